#include "bootstrap/pmi.h"

#include <poll.h>
#include <sys/socket.h>

#include "base/error.h"

namespace hvd {
namespace {

// A request and its reply are each one line of NAME=VALUE words.
class PmiClient {
 public:
  PmiClient(int socket, const Deadline& deadline) : socket_(socket), deadline_(deadline) {}

  // Returns the reply's value for `wanted`.
  [[nodiscard]] std::string ask(const std::string& request, std::string_view wanted = "cmd") const {
    const std::string line = concat("cmd=", request, "\n");
    if (std::cmp_not_equal(send(socket_, line.data(), line.size(), MSG_NOSIGNAL), line.size())) {
      throw_errno("init: cannot write to PMI_FD");
    }
    const std::string reply = read_line();
    const auto code = value_in(reply, "rc");
    const auto value = value_in(reply, wanted);
    if (value && code.value_or("0") == "0") return *value;
    throw Error(Status::system_error,
                concat("init: the scheduler's PMI has answered '", reply, "' to ",
                       split(request, ' ')[0], "; set MASTER_ADDR to rank 0's host instead"));
  }

  void tell(const std::string& request) const { static_cast<void>(ask(request)); }

 private:
  static std::optional<std::string> value_in(std::string_view reply, std::string_view name) {
    for (const std::string_view word : split(reply, ' ')) {
      if (word.starts_with(concat(name, "="))) return std::string(word.substr(name.size() + 1));
    }
    return std::nullopt;
  }

  [[nodiscard]] std::string read_line() const {
    constexpr size_t kLongestLine = 4096;
    std::string line;
    for (char letter = 0; line.size() < kLongestLine; line += letter) {
      pollfd request{socket_, POLLIN, 0};
      while (poll(&request, 1, kPollInterval / std::chrono::milliseconds(1)) <= 0)
        deadline_.check();
      if (recv(socket_, &letter, 1, 0) != 1 || letter == '\n') break;
    }
    return line;
  }

  int socket_;
  const Deadline& deadline_;
};

}  // namespace

std::string broadcast_through_pmi(int socket, int rank, const std::string& text,
                                  const Deadline& deadline) {
  const PmiClient pmi(socket, deadline);
  pmi.tell("init pmi_version=1 pmi_subversion=1");
  const std::string key = concat("kvsname=", pmi.ask("get_my_kvsname", "kvsname"), " key=horovod");
  if (rank == 0) pmi.tell(concat("put ", key, " value=", text));
  pmi.tell("barrier_in");
  std::string value = pmi.ask("get " + key, "value");
  pmi.tell("finalize");
  return value;
}

}  // namespace hvd
