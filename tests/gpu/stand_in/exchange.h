// What one group of NCCL's calls does once its stream gets to it.
#pragma once

#include <array>
#include <deque>
#include <vector>

#include "arithmetic.h"
#include "mesh.h"

namespace stand_in {

enum class Kind { allreduce, reduce, reducescatter, allgather, broadcast, send, receive };

inline const char* name_of(Kind kind) {
  constexpr std::array kNames{"ncclAllReduce", "ncclReduce", "ncclReduceScatter", "ncclAllGather",
                              "ncclBroadcast", "ncclSend",   "ncclRecv"};
  return kNames[static_cast<size_t>(kind)];
}

struct Call {
  Kind kind = Kind::send;
  size_t count = 0;
  int peer = 0;  // Or the root.
  Arithmetic how;
  Range input;  // Each is empty where this rank does not use it.
  Range output;

  [[nodiscard]] bool is_collective() const { return kind < Kind::send; }
  [[nodiscard]] size_t bytes() const { return count * size_of(how.type); }
  [[nodiscard]] std::byte* target() const { return const_cast<std::byte*>(output.data); }

  // The two ends of a socket must have the same.
  [[nodiscard]] std::string signature() const {
    const std::string data = join("count ", count, ", type ", how.type);
    if (!is_collective()) return join("ncclSend/ncclRecv(", data, ")");
    return join(name_of(kind), "(", data, ", op ", how.op, ", root ", peer, ")");
  }
};

// It lives on the stream's thread, for one group. It throws Stuck, or Misuse if ranks disagree.
class Exchange {
 public:
  Exchange(Mesh& mesh, int rank, int size) : mesh_(mesh), rank_(rank), size_(size) {
    for (int step = 1; step < size; ++step) peers_.push_back((rank + step) % size);
  }

  void run(const std::vector<Call>& calls) {
    mesh_.throw_if_stopped();
    for (const Call& call : calls) {
      if (call.is_collective()) run_collective(call);
    }
    std::deque<Range> to_self;
    for (const Call& call : calls) {
      if (call.kind == Kind::send && call.peer == rank_) to_self.push_back(call.input);
    }
    for (const Call& call : calls) {
      if (call.is_collective()) continue;
      if (call.peer != rank_) {
        plan_message(call);
      } else if (call.kind == Kind::receive) {
        copy(call.target(), to_self.front());
        to_self.pop_front();
      }
    }
    mesh_.run();
  }

 private:
  using Signature = std::array<char, 96>;
  static constexpr size_t kSlice = size_t{1} << 20;  // The most that a rank reduces at a time.

  static void copy(std::byte* to, const Range& from) {
    if (from.bytes > 0 && to != from.data) std::memcpy(to, from.data, from.bytes);
  }

  // No data moves until the other end has come to the same call.
  void plan_handshake(int socket, int peer, const Call& call) {
    Signature& ours = signatures_.emplace_back();
    Signature& theirs = signatures_.emplace_back();
    call.signature().copy(ours.data(), ours.size() - 1);
    mesh_.write(socket, &ours, sizeof(ours));
    mesh_.read(socket, &theirs, sizeof(theirs), [this, peer, &ours, &theirs] {
      require(ours == theirs, "ranks disagree: rank ", rank_, " called ", ours.data(), " and rank ",
              peer, " called ", theirs.data());
    });
  }

  void plan_message(const Call& call) {
    const int socket = call.kind == Kind::send ? mesh_.to(call.peer) : mesh_.from(call.peer);
    plan_handshake(socket, call.peer, call);
    mesh_.write(socket, call.input.data, call.input.bytes);
    mesh_.read(socket, call.target(), call.output.bytes);
  }

  void run_collective(const Call& call) {
    for (const int peer : peers_) {
      plan_handshake(mesh_.to(peer), peer, call);
      plan_handshake(mesh_.from(peer), peer, call);
    }
    mesh_.run();
    const size_t bytes = call.bytes();
    if (bytes == 0) return;
    if (call.kind == Kind::allreduce) return allreduce(call);
    const bool has_root = call.kind == Kind::reduce || call.kind == Kind::broadcast;
    const auto block_of = [&](int rank, size_t start, size_t length) {
      if (has_root) return Part{start, rank == call.peer ? length : 0};
      return Part{rank * bytes + start, length};
    };
    if (call.kind == Kind::allgather || call.kind == Kind::broadcast) {
      copy(call.target() + block_of(rank_, 0, bytes).start, call.input);
      return spread(call, [&](int rank) { return block_of(rank, 0, bytes); });
    }
    for (size_t start = 0; start < bytes; start += kSlice) {
      const size_t length = std::min(kSlice, bytes - start);
      collect(call, start, [&](int rank) { return block_of(rank, start, length); });
    }
  }

  void allreduce(const Call& call) {
    const size_t element = size_of(call.how.type);
    const size_t bytes = call.bytes();
    for (size_t start = 0; start < bytes; start += kSlice * size_) {
      const size_t count = std::min(kSlice * size_, bytes - start) / element;
      const auto part_of = [&](int rank) {
        const size_t first = count * rank / size_;
        return Part{start + first * element, (count * (rank + 1) / size_ - first) * element};
      };
      collect(call, part_of(rank_).start, part_of);
      spread(call, part_of);
    }
  }

  struct Part {
    size_t start;
    size_t bytes;
  };

  // Each rank reduces its part of the inputs, in the order of a ring that ends with itself.
  void collect(const Call& call, size_t output_start, const std::function<Part(int)>& part_of) {
    const Part own = part_of(rank_);
    scratch_.resize(std::max(scratch_.size(), own.bytes * size_));
    std::vector<std::byte*> terms;
    for (const int peer : peers_) {
      terms.push_back(scratch_.data() + terms.size() * own.bytes);
      mesh_.read(mesh_.from(peer), terms.back(), own.bytes);
      mesh_.write(mesh_.to(peer), call.input.data + part_of(peer).start, part_of(peer).bytes);
    }
    mesh_.run();
    if (own.bytes == 0) return;
    terms.push_back(scratch_.data() + terms.size() * own.bytes);
    copy(terms.back(), {call.input.data + own.start, own.bytes});
    reduce(call.how, terms, own.bytes);
    copy(call.target() + output_start, {terms[0], own.bytes});
  }

  // Each rank gives the others its part of the output.
  void spread(const Call& call, const std::function<Part(int)>& part_of) {
    for (const int peer : peers_) {
      mesh_.write(mesh_.to(peer), call.target() + part_of(rank_).start, part_of(rank_).bytes);
      mesh_.read(mesh_.from(peer), call.target() + part_of(peer).start, part_of(peer).bytes);
    }
    mesh_.run();
  }

  Mesh& mesh_;
  int rank_;
  int size_;
  std::vector<int> peers_;
  std::deque<Signature> signatures_;
  std::vector<std::byte> scratch_;
};

}  // namespace stand_in
