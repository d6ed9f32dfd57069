#include "bootstrap/rendezvous_store.h"

#include <fcntl.h>
#include <pwd.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <filesystem>

#include "base/error.h"
#include "base/log.h"
#include "base/resources.h"
#include "base/settings.h"

namespace hvd {
namespace {

class FileStore final : public RendezvousStore {
 public:
  explicit FileStore(std::filesystem::path folder) : folder_(std::move(folder)) {}

  ~FileStore() override {
    if (!posted_.empty()) unlink(posted_.c_str());
  }

  // Writes a temporary file and renames it, so that no reader sees half an entry.
  void post(const std::string& name, const std::string& text) override {
    std::error_code ignored;  // Opening the file says why.
    std::filesystem::create_directories(folder_, ignored);
    const std::filesystem::path path = folder_ / name;
    posted_ = folder_ / concat(name, ".", random_word());
    const FileDescriptor file(open(posted_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
    if (!file || std::cmp_not_equal(write(file.get(), text.data(), text.size()), text.size()) ||
        fsync(file.get()) != 0 || rename(posted_.c_str(), path.c_str()) != 0) {
      throw_errno("init: cannot write the rendezvous file ", path.native());
    }
    posted_ = path;
  }

  std::optional<std::string> read(const std::string& name) override {
    // Opening the folder makes NFS forget that the file was not there a moment ago.
    const FileDescriptor folder(open(folder_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    if (!folder) return std::nullopt;
    const FileDescriptor file(
        openat(folder.get(), name.c_str(), O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC));
    struct stat status{};
    if (!file || fstat(file.get(), &status) != 0) return std::nullopt;
    // NFS may show root's files as nobody's, so root goes by the folder's owner too.
    struct stat around{};
    fstat(folder.get(), &around);
    if (status.st_uid != geteuid() && (geteuid() != 0 || status.st_uid != around.st_uid)) {
      throw_invalid("init: ", (folder_ / name).native(), " is another user's; set ",
                    "HOROVOD_RENDEZVOUS_DIR to a folder of your own");
    }
    std::array<char, 16 << 10> text{};
    const ssize_t size = ::read(file.get(), text.data(), text.size());
    return size > 0 ? std::optional(std::string(text.data(), static_cast<size_t>(size)))
                    : std::nullopt;
  }

  [[nodiscard]] std::string describe() const override { return "a file in " + folder_.native(); }

 private:
  std::filesystem::path folder_;
  std::filesystem::path posted_;
};

// Writes each entry to both stores. One that succeeds is enough.
class MirroredStore final : public RendezvousStore {
 public:
  MirroredStore(std::unique_ptr<RendezvousStore> first, std::unique_ptr<RendezvousStore> second)
      : first_(std::move(first)), second_(std::move(second)) {}

  void post(const std::string& name, const std::string& text) override {
    try {
      first_->post(name, text);
    } catch (const Error&) {
      return second_->post(name, text);
    }
    try {
      second_->post(name, text);
    } catch (const Error& error) {
      log(LogLevel::debug, error.what());
    }
  }

  std::optional<std::string> read(const std::string& name) override {
    const auto text = first_->read(name);
    return text ? text : second_->read(name);
  }

  [[nodiscard]] std::string describe() const override {
    return first_->describe() + " or " + second_->describe();
  }

 private:
  std::unique_ptr<RendezvousStore> first_;
  std::unique_ptr<RendezvousStore> second_;
};

class TorchrunStore final : public RendezvousStore {
 public:
  explicit TorchrunStore(hvd_store store) : store_(store) {}

  void post(const std::string& name, const std::string& text) override { ask(name, text.c_str()); }

  std::optional<std::string> read(const std::string& name) override { return ask(name, nullptr); }

  [[nodiscard]] std::string describe() const override {
    return "the store at MASTER_ADDR and MASTER_PORT";
  }

 private:
  std::optional<std::string> ask(const std::string& name, const char* text) const {
    const char* found = nullptr;
    if (store_(name.c_str(), text, &found) != 0) {
      throw Error(Status::interrupted, "init: torchrun's store has failed");
    }
    return found == nullptr ? std::nullopt : std::optional<std::string>(found);
  }

  hvd_store store_;
};

// As Debian calls the home of a user who has none. Writing there fails, and says what to do.
constexpr const char* kNoHome = "/nonexistent";

std::string home_folder() {
  if (const auto home = environment_variable("HOME")) return *home;
  passwd entry{};
  passwd* found = nullptr;
  std::array<char, 16 << 10> room{};
  getpwuid_r(geteuid(), &entry, room.data(), room.size(), &found);
  return found == nullptr ? kNoHome : found->pw_dir;
}

}  // namespace

std::unique_ptr<RendezvousStore> make_file_store(const std::string& folder) {
  return std::make_unique<FileStore>(folder);
}

std::unique_ptr<RendezvousStore> make_default_file_store(bool one_host) {
  auto in_home = make_file_store(home_folder() + "/.horovod");
  if (!one_host) return in_home;
  // Not TMPDIR, which a scheduler may set for each task.
  return std::make_unique<MirroredStore>(std::move(in_home), make_file_store("/tmp"));
}

std::unique_ptr<RendezvousStore> make_torchrun_store(hvd_store store) {
  return std::make_unique<TorchrunStore>(store);
}

}  // namespace hvd
