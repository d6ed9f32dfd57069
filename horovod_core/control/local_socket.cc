#include "control/local_socket.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "base/error.h"
#include "base/wire.h"

namespace hvd {
namespace {

// Room for a card from each of tens of thousands of ranks.
constexpr size_t kLargestFrame = size_t{16} << 20;

class Address {
 public:
  explicit Address(const std::string& name)
      : size_(static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + name.size())) {
    if (size_ > sizeof(address_)) throw_invalid("the socket name '", name, "' is too long");
    address_.sun_family = AF_UNIX;
    name.copy(&address_.sun_path[1], name.size());
  }
  [[nodiscard]] const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&address_); }
  [[nodiscard]] socklen_t size() const { return size_; }

 private:
  sockaddr_un address_{};
  socklen_t size_;
};

// One byte, with room for one descriptor beside it.
class FileMessage {
 public:
  FileMessage() {
    header_.msg_iov = &vector_;
    header_.msg_iovlen = 1;
    header_.msg_control = control_;
    header_.msg_controllen = sizeof(control_);
  }
  msghdr* get() { return &header_; }

 private:
  char byte_ = 0;
  iovec vector_{&byte_, 1};
  alignas(cmsghdr) char control_[CMSG_SPACE(sizeof(int))] = {};
  msghdr header_{};
};

FileDescriptor open_socket() {
  FileDescriptor socket(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (!socket) throw_errno("cannot open a Unix socket");
  return socket;
}

[[noreturn]] void throw_hung_up(const Patience& patience) {
  throw Error(Status::peer_lost,
              concat("the connection closed while this rank waited for ", patience.waiting_for));
}

// The bytes that a non-blocking transfer moved, which is 0 if it should be tried again.
size_t transferred(ssize_t result, const Patience& patience) {
  if (result > 0) return static_cast<size_t>(result);
  if (result < 0 && (errno == EINTR || errno == EAGAIN)) return 0;
  if (result == 0 || errno == EPIPE || errno == ECONNRESET) throw_hung_up(patience);
  throw_errno("a socket failed while this rank waited for ", patience.waiting_for);
}

}  // namespace

LocalSocket LocalSocket::listen(const std::string& name) {
  FileDescriptor socket = open_socket();
  const Address address(name);
  if (bind(socket.get(), address.get(), address.size()) != 0 ||
      ::listen(socket.get(), SOMAXCONN) != 0) {
    throw_errno("cannot listen on the Unix socket @", name);
  }
  return LocalSocket(std::move(socket));
}

LocalSocket LocalSocket::connect(const std::string& name) {
  LocalSocket connection(open_socket());
  const Address address(name);
  while (::connect(connection.socket_.get(), address.get(), address.size()) != 0) {
    if (errno != EINTR) throw_errno("cannot connect to the Unix socket @", name);
  }
  if (!connection.peer_is_same_user()) {
    throw Error(Status::system_error, concat("the Unix socket @", name, " is another user's"));
  }
  return connection;
}

LocalSocket LocalSocket::accept(const Patience& patience) const {
  while (true) {
    await(POLLIN, patience);
    LocalSocket connection(FileDescriptor(accept4(socket_.get(), nullptr, nullptr, SOCK_CLOEXEC)));
    if (!connection.socket_ && errno != EINTR && errno != ECONNABORTED) {
      throw_errno("cannot accept a connection");
    }
    if (connection.socket_ && connection.peer_is_same_user()) return connection;
  }
}

bool LocalSocket::peer_is_same_user() const {
  ucred peer{};
  socklen_t size = sizeof(peer);
  return getsockopt(socket_.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
         peer.uid == geteuid();
}

void LocalSocket::await(short event, const Patience& patience) const {
  constexpr int kSliceMs = std::chrono::ceil<std::chrono::milliseconds>(kPatrolInterval).count();
  pollfd request{socket_.get(), event, 0};
  while (poll(&request, 1, kSliceMs) <= 0) {
    if (patience.interrupted && patience.interrupted()) {
      throw Error(Status::interrupted, concat("interrupted, waiting for ", patience.waiting_for));
    }
    if (Clock::now() >= patience.deadline) {
      throw Error(Status::timed_out, concat("timed out waiting for ", patience.waiting_for));
    }
  }
}

void LocalSocket::send(const std::vector<std::string>& fields, const Patience& patience) const {
  std::string body;
  for (const std::string& field : fields) WireWriter(body).text(field);
  std::string frame;
  WireWriter(frame).text(body);
  for (std::string_view rest = frame; !rest.empty();) {
    await(POLLOUT, patience);
    rest.remove_prefix(transferred(
        ::send(socket_.get(), rest.data(), rest.size(), MSG_NOSIGNAL | MSG_DONTWAIT), patience));
  }
}

std::string LocalSocket::read(size_t size, const Patience& patience) const {
  std::string bytes(size, '\0');
  for (size_t done = 0; done < size;) {
    await(POLLIN, patience);
    done += transferred(recv(socket_.get(), &bytes[done], size - done, MSG_DONTWAIT), patience);
  }
  return bytes;
}

std::vector<std::string> LocalSocket::receive(const Patience& patience) const {
  const auto size = WireReader(read(sizeof(uint32_t), patience)).value<uint32_t>();
  if (size > kLargestFrame) throw_malformed("it is too large");
  const std::string body = read(size, patience);
  std::vector<std::string> fields;
  for (WireReader reader(body); !reader.at_end();) fields.emplace_back(reader.text());
  return fields;
}

void LocalSocket::send_file(const FileDescriptor& file, const Patience& patience) const {
  FileMessage message;
  cmsghdr* const control = CMSG_FIRSTHDR(message.get());
  control->cmsg_level = SOL_SOCKET;
  control->cmsg_type = SCM_RIGHTS;
  control->cmsg_len = CMSG_LEN(sizeof(int));
  const int fd = file.get();
  std::memcpy(CMSG_DATA(control), &fd, sizeof(fd));
  do {
    await(POLLOUT, patience);
  } while (transferred(sendmsg(socket_.get(), message.get(), MSG_NOSIGNAL | MSG_DONTWAIT),
                       patience) == 0);
}

FileDescriptor LocalSocket::receive_file(const Patience& patience) const {
  FileMessage message;
  do {
    await(POLLIN, patience);
  } while (transferred(recvmsg(socket_.get(), message.get(), MSG_CMSG_CLOEXEC | MSG_DONTWAIT),
                       patience) == 0);
  const cmsghdr* const control = CMSG_FIRSTHDR(message.get());
  if (control == nullptr || control->cmsg_type != SCM_RIGHTS) {
    throw Error(Status::system_error, concat("no file came with ", patience.waiting_for,
                                             "; is this process at its limit of open files?"));
  }
  int fd = -1;
  std::memcpy(&fd, CMSG_DATA(control), sizeof(fd));
  return FileDescriptor(fd);
}

void LocalSocket::hang_up() const { shutdown(socket_.get(), SHUT_RDWR); }

}  // namespace hvd
