#include "trace/timeline_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/log.h"

namespace hvd {
namespace {

// The format's number follows the origin. It changes if a reader of the last one would go wrong.
constexpr std::string_view kOpening =
    "[\n"
    R"({"name":"horovod","ph":"M","pid":0,"args":{"start_time_since_epoch_in_micros":)";
constexpr std::string_view kClosing = "\n]\n";

bool write_at(const FileDescriptor& file, std::string_view bytes, off_t offset) {
  while (!bytes.empty()) {
    const ssize_t count = pwrite(file.get(), bytes.data(), bytes.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) return false;
    bytes.remove_prefix(static_cast<size_t>(count));
    offset += count;
  }
  return true;
}

std::string read_at(const FileDescriptor& file, size_t size, off_t offset) {
  std::string bytes(size, '\0');
  const ssize_t count = pread(file.get(), bytes.data(), size, offset);
  bytes.resize(static_cast<size_t>(std::max<ssize_t>(count, 0)));
  return bytes;
}

}  // namespace

TimelineFile::TimelineFile(std::string path, bool continues)
    : path_(std::move(path)), file_(open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666)) {
  const std::string trouble = concat("cannot write the timeline to '", path_, "'");
  if (!file_) throw_invalid(trouble, ": ", std::system_category().message(errno));
  // A forked child does not inherit a POSIX lock. A file system that has no locks is tolerated.
  struct flock whole{};
  whole.l_type = F_WRLCK;
  // An elastic job's earlier rank 0 may hold it until it has been killed.
  if (fcntl(file_.get(), F_SETLK, &whole) != 0 && (errno == EAGAIN || errno == EACCES) &&
      !continues) {
    throw_invalid(trouble, ": another job is writing its own there; give each a file");
  }
  using std::chrono::microseconds;
  const auto now =
      std::chrono::floor<microseconds>(std::chrono::system_clock::now().time_since_epoch());
  const auto earlier = continues ? earlier_origin() : std::nullopt;
  origin_ = Clock::now() - (now - microseconds(earlier.value_or(now.count())));
  std::string opening;
  if (!earlier) {
    opening = concat(kOpening, now.count(), R"(,"format":1}})");
    end_ = 0;
  }
  const bool is_cut = ftruncate(file_.get(), end_) == 0 || errno == EINVAL;  // As for /dev/null.
  if (!is_cut || !write_at(file_, concat(opening, kClosing), end_)) {
    throw_invalid(trouble, ": ", std::system_category().message(errno));
  }
  end_ += std::ssize(opening);
}

// Also finds the end of the last whole event, since the file's writer may have been killed.
std::optional<int64_t> TimelineFile::earlier_origin() {
  constexpr size_t kLongestEvent = size_t{1} << 20;
  const std::string start = read_at(file_, kOpening.size() + 32, 0);
  int64_t origin = 0;
  if (!start.starts_with(kOpening) ||
      std::from_chars(start.data() + kOpening.size(), start.data() + start.size(), origin).ec !=
          std::errc()) {
    return std::nullopt;
  }
  const off_t from = std::max<off_t>(lseek(file_.get(), 0, SEEK_END) - off_t{kLongestEvent}, 0);
  const std::string tail = read_at(file_, kLongestEvent, from);
  const size_t last = tail.ends_with(kClosing) ? tail.size() - kClosing.size() : tail.rfind(",\n");
  if (last == std::string::npos) return std::nullopt;
  end_ = from + static_cast<off_t>(last);
  return origin;
}

void TimelineFile::append(std::string events) {
  if (events.empty() || !file_) return;
  const off_t size = std::ssize(events);
  if (write_at(file_, events.append(kClosing), end_)) {
    end_ += size;
    return;
  }
  log(LogLevel::error, "the timeline in '", path_,
      "' ends here, since no more can be written: ", std::system_category().message(errno));
  if (ftruncate(file_.get(), end_) == 0) write_at(file_, kClosing, end_);
  file_ = FileDescriptor();
}

}  // namespace hvd
