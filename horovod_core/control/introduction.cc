#include "control/introduction.h"

#include <sched.h>
#include <sys/mman.h>

#include <map>

#include "base/error.h"
#include "base/wire.h"
#include "control/local_socket.h"

namespace hvd {
namespace {

// What a rank tells the others.
struct Card {
  std::string socket_name;  // Where rank 0 hands out the memory file,
  std::string token;        // and what it must be shown first.
  cpu_set_t cores{};
  std::vector<std::string> terms;

  [[nodiscard]] std::string encode() const {
    std::string bytes;
    WireWriter writer(bytes);
    writer.text(socket_name);
    writer.text(token);
    writer.value(cores);
    for (const std::string& term : terms) writer.text(term);
    return bytes;
  }

  static Card decode(std::string_view bytes) {
    WireReader reader(bytes);
    Card card;
    card.socket_name = reader.text();
    card.token = reader.text();
    card.cores = reader.value<cpu_set_t>();
    while (!reader.at_end()) card.terms.emplace_back(reader.text());
    return card;
  }
};

void compare_terms(const Terms& terms, const std::vector<Card>& cards) {
  for (size_t term = 0; term < terms.size(); ++term) {
    std::map<std::string, std::vector<int>> holders;
    for (size_t rank = 0; rank < cards.size(); ++rank) {
      holders[cards[rank].terms.at(term)].push_back(static_cast<int>(rank));
    }
    if (holders.size() == 1) continue;
    std::string who;
    for (const auto& [value, ranks] : holders) {
      who += concat(who.empty() ? "" : ", ", value, " on ", describe_ranks(ranks));
    }
    throw_invalid("init: ", terms[term].first, " is ", who, "; it must be the same on every rank");
  }
}

int count_cores(const std::vector<Card>& cards) {
  cpu_set_t all{};
  for (const Card& card : cards) CPU_OR(&all, &all, &card.cores);
  return CPU_COUNT(&all);
}

void hand_out(const LocalSocket& listener, const FileDescriptor& memory, const std::string& token,
              int guests, const Patience& patience) {
  // A rank shows its token as soon as it has connected. A stranger may not keep the others waiting.
  constexpr Duration kTimeToShowToken = std::chrono::seconds(5);
  while (guests > 0) {
    const LocalSocket guest = listener.accept(patience);
    const Patience brief{Clock::now() + kTimeToShowToken, "a token", patience.interrupted};
    try {
      if (guest.receive(brief) != std::vector{token}) continue;
    } catch (const Error& error) {
      if (error.status() == Status::interrupted) throw;
      continue;
    }
    guest.send_file(memory, patience);
    --guests;
  }
}

}  // namespace

Introduction introduce(Controller& controller, const Terms& terms, Duration timeout,
                       const InterruptCheck& interrupted) {
  const int rank = controller.rank();
  const int size = controller.size();
  Card mine;
  for (const auto& term : terms) mine.terms.push_back(term.second);
  // This fails only where there are more cores than a cpu_set_t holds, which is plenty.
  if (sched_getaffinity(0, sizeof(mine.cores), &mine.cores) != 0) {
    std::memset(&mine.cores, 0xff, sizeof(mine.cores));
  }
  std::optional<LocalSocket> listener;
  if (rank == 0 && size > 1) {
    mine.socket_name = concat("horovod-memory-", random_word());
    mine.token = concat(random_word(), "-", random_word());
    listener = LocalSocket::listen(mine.socket_name);
  }

  std::vector<Card> cards;
  for (const std::string& card : controller.allgather(mine.encode())) {
    cards.push_back(Card::decode(card));
  }
  compare_terms(terms, cards);

  const Patience patience{Clock::now() + timeout, "the host's shared memory, in init()",
                          interrupted};
  FileDescriptor memory;
  if (rank == 0) {
    // Unlike a file in /dev/shm, this has no size limit and no name to leave behind.
    memory = FileDescriptor(memfd_create("horovod", MFD_CLOEXEC));
    if (!memory) throw_errno("init: cannot create shared memory with memfd_create");
    if (listener) hand_out(*listener, memory, mine.token, size - 1, patience);
  } else {
    const LocalSocket leader = LocalSocket::connect(cards[0].socket_name);
    leader.send({cards[0].token}, patience);
    memory = leader.receive_file(patience);
  }
  const hvd_place place{.rank = rank,
                        .size = size,
                        .local_rank = rank,
                        .local_size = size,
                        .cross_rank = 0,
                        .cross_size = 1,
                        .is_homogeneous = 1};
  return {place, std::move(memory), count_cores(cards)};
}

}  // namespace hvd
