// Gloo's TCP transport. Its collectives are not used: they have no bfloat16, add 16-bit floats in
// 16 bits, and cannot be stopped when a peer dies.
#include <dlfcn.h>
#include <gloo/transport/context.h>
#include <gloo/transport/tcp/device.h>

#include <condition_variable>
#include <future>
#include <map>
#include <mutex>
#include <thread>

#include "backends/gloo/gloo.h"
#include "base/signals.h"
#include "base/wire.h"

namespace hvd {
namespace {

namespace transport = gloo::transport;

// A slow peer is no error, and the control connections find a lost one.
constexpr std::chrono::milliseconds kNoTimeout = std::chrono::hours(24 * 365);

// Gloo writes to its sockets from the calling thread, so a closed socket would raise SIGPIPE there.
// Such a write does not throw, so any pending SIGPIPE is always discarded.
class PipeSignalDropped {
 public:
  PipeSignalDropped() {
    sigemptyset(&pipe_);
    sigaddset(&pipe_, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &pipe_, &before_);
  }
  PipeSignalDropped(const PipeSignalDropped&) = delete;
  PipeSignalDropped& operator=(const PipeSignalDropped&) = delete;
  ~PipeSignalDropped() {
    if (sigismember(&before_, SIGPIPE) != 0) return;
    const timespec now{};
    sigtimedwait(&pipe_, nullptr, &now);
    pthread_sigmask(SIG_SETMASK, &before_, nullptr);
  }

 private:
  sigset_t pipe_{};
  sigset_t before_{};
};

// Most of an address is zeros, and every rank gets the addresses of every pair.
void write_address(WireWriter& writer, const std::vector<char>& address) {
  std::vector<uint8_t> runs;
  for (const char byte : address) {
    if (runs.empty() || runs.back() == UINT8_MAX || runs.end()[-2] != static_cast<uint8_t>(byte)) {
      runs.insert(runs.end(), {static_cast<uint8_t>(byte), 0});
    }
    ++runs.back();
  }
  writer.values(runs);
}

std::vector<char> read_address(std::string_view info, int index) {
  WireReader reader(info);
  for (int i = 0; i < index; ++i) reader.text();
  const std::string_view runs = reader.text();
  std::vector<char> address;
  for (size_t at = 0; at + 1 < runs.size(); at += 2) {
    address.insert(address.end(), static_cast<uint8_t>(runs[at + 1]), runs[at]);
  }
  return address;
}

class GlooTransport final : public Transport {
 public:
  explicit GlooTransport(const GlooOptions& options) : give_up_(options.give_up) {
    const int size = static_cast<int>(options.address_toward.size());
    std::string info;
    WireWriter writer(info);
    for (int peer = 0; peer < size; ++peer) {
      transport::Context& context = *by_peer_.emplace_back(&context_for(options, peer));
      write_address(writer, peer == options.rank ? std::vector<char>()
                                                 : context.createPair(peer)->address().bytes());
    }
    connect_pairs(options, options.allgather(info));
    const SignalsBlocked blocked;
    watcher_ = std::thread([this] { watch(); });
  }

  ~GlooTransport() override {
    {
      const std::lock_guard lock(mutex_);
      ending_ = true;
    }
    changed_.notify_all();
    watcher_.join();
  }

  void post(size_t batch, const Transfer& transfer) override {
    if (batches_.size() <= batch) batches_.resize(batch + 1);
    transport::Context& context = *by_peer_.at(static_cast<size_t>(transfer.peer));
    batches_[batch].push_back(
        {transfer, context.createUnboundBuffer(transfer.data, transfer.size)});
    transport::UnboundBuffer& buffer = *batches_[batch].back().buffer;
    const auto slot = static_cast<uint64_t>(transfer.tag);
    naming(transfer.peer, [&] {
      const PipeSignalDropped dropped;
      is_send(transfer) ? buffer.send(transfer.peer, slot) : buffer.recv(transfer.peer, slot);
    });
  }

  void finish(size_t batch) override {
    if (batches_.size() <= batch) return;
    for (const Posted& posted : batches_[batch]) {
      set_awaited(&posted);
      naming(posted.transfer.peer, [&] {
        transport::UnboundBuffer& buffer = *posted.buffer;
        if (is_send(posted.transfer) ? buffer.waitSend(kNoTimeout) : buffer.waitRecv(kNoTimeout)) {
          return;
        }
        throw std::runtime_error("the job has failed");
      });
    }
    set_awaited(nullptr);
    batches_[batch].clear();
  }

 private:
  struct Posted {
    Transfer transfer;
    std::unique_ptr<transport::UnboundBuffer> buffer;
  };

  static bool is_send(const Transfer& transfer) {
    return transfer.direction == Transfer::Direction::send;
  }

  template <typename OpParams>
  static void naming(int peer, const OpParams& call) {
    try {
      call();
    } catch (const std::exception& error) {
      throw std::runtime_error(concat("Gloo's connection to rank ", peer, ": ", error.what()));
    }
  }

  // Gloo waits five times its timeout to connect, even to a dead rank. So a helper thread waits
  // instead, and owns what it uses, so that it can be abandoned.
  void connect_pairs(const GlooOptions& options, std::vector<std::string> infos) {
    // Relaxed: nothing is published through it.
    const auto awaited = std::make_shared<std::atomic<int>>(0);
    std::packaged_task<void()> task([rank = options.rank, infos = std::move(infos),
                                     contexts = contexts_, by_peer = by_peer_, awaited] {
      for (int peer = 0; std::cmp_less(peer, by_peer.size()); ++peer) {
        if (peer == rank) continue;
        awaited->store(peer, std::memory_order_relaxed);
        const auto index = static_cast<size_t>(peer);
        naming(peer, [&] {
          by_peer[index]->getPair(peer)->connect(read_address(infos.at(index), rank));
        });
      }
    });
    std::future<void> connected = task.get_future();
    std::thread thread = [&] {
      const SignalsBlocked blocked;
      return std::thread(std::move(task));
    }();
    try {
      while (connected.wait_for(kPollInterval) != std::future_status::ready) {
        options.while_connecting(awaited->load(std::memory_order_relaxed));
      }
    } catch (const std::exception&) {
      thread.detach();
      throw;
    }
    thread.join();
    connected.get();
  }

  // A Gloo device has one address, and different peers may need different ones.
  transport::Context& context_for(const GlooOptions& options, int peer) {
    const std::string& address = options.address_toward[static_cast<size_t>(peer)];
    std::shared_ptr<transport::Context>& context = contexts_[address];
    if (context) return *context;
    transport::tcp::attr attributes;
    attributes.hostname = address;
    const SignalsBlocked blocked;
    context = transport::tcp::CreateDevice(attributes)
                  ->createContext(options.rank, static_cast<int>(options.address_toward.size()));
    context->setTimeout(std::chrono::ceil<std::chrono::milliseconds>(options.timeout));
    return *context;
  }

  void set_awaited(const Posted* posted) {
    const std::lock_guard lock(mutex_);
    awaited_ = posted;
    has_waited_ = true;
    if (watcher_rests_) changed_.notify_all();
  }

  // A timeout in Gloo breaks every connection, so this watchdog thread aborts the wait instead. It
  // polls while transfers keep coming, and sleeps once they stop.
  void watch() {
    pthread_setname_np(pthread_self(), "horovod-gloo");
    std::unique_lock lock(mutex_);
    while (!ending_) {
      watcher_rests_ = awaited_ == nullptr && !std::exchange(has_waited_, false);
      if (watcher_rests_) {
        changed_.wait(lock);
        continue;
      }
      changed_.wait_for(lock, kPollInterval);
      if (awaited_ == nullptr || ending_ || !give_up_()) continue;
      awaited_->buffer->abortWaitSend();
      awaited_->buffer->abortWaitRecv();
    }
  }

  GiveUp give_up_;
  std::map<std::string, std::shared_ptr<transport::Context>> contexts_;  // By address.
  std::vector<transport::Context*> by_peer_;
  std::vector<std::vector<Posted>> batches_;

  std::mutex mutex_;
  std::condition_variable changed_;
  const Posted* awaited_ = nullptr;
  bool has_waited_ = false;
  bool watcher_rests_ = false;
  bool ending_ = false;
  std::thread watcher_;
};

std::unique_ptr<Transport> connect(const GlooOptions& options) {
  return std::make_unique<GlooTransport>(options);
}

std::string library() {
  Dl_info where{};
  dladdr(reinterpret_cast<const void*>(&gloo::transport::tcp::CreateDevice), &where);
  return where.dli_fname;
}

constexpr GlooPlugin kPlugin{connect, library};

}  // namespace
}  // namespace hvd

extern "C" HVD_API const void* hvd_plugin() { return &hvd::kPlugin; }
