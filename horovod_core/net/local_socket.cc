#include "net/local_socket.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cstring>

#include "base/error.h"

namespace hvd {
namespace {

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

bool peer_is_same_user(const Socket& socket) {
  ucred peer{};
  socklen_t size = sizeof(peer);
  return getsockopt(socket.descriptor(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
         peer.uid == geteuid();
}

}  // namespace

Socket listen_locally(const std::string& name) {
  Socket socket = Socket::open(AF_UNIX);
  const Address address(name);
  if (bind(socket.descriptor(), address.get(), address.size()) != 0 ||
      listen(socket.descriptor(), SOMAXCONN) != 0) {
    throw_errno("cannot listen on the Unix socket @", name);
  }
  return socket;
}

Socket connect_locally(const std::string& name) {
  Socket socket = Socket::open(AF_UNIX);
  const Address address(name);
  while (connect(socket.descriptor(), address.get(), address.size()) != 0) {
    if (errno != EINTR) throw_errno("cannot connect to the Unix socket @", name);
  }
  if (!peer_is_same_user(socket)) {
    throw Error(Status::system_error, concat("the Unix socket @", name, " is another user's"));
  }
  return socket;
}

FileDescriptor open_beacon(const std::string& name) {
  FileDescriptor beacon(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  const Address address(name);
  if (!beacon || bind(beacon.get(), address.get(), address.size()) != 0) {
    throw_errno("init: cannot open the Unix socket @", name);
  }
  return beacon;
}

bool reaches_beacon(const std::string& name) {
  const FileDescriptor probe(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  if (!probe) throw_errno("init: cannot open a Unix socket");
  const Address address(name);
  return connect(probe.get(), address.get(), address.size()) == 0;
}

std::pair<FileDescriptor, FileDescriptor> local_pair() {
  int ends[2] = {};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0) throw_errno("socketpair");
  return {FileDescriptor(ends[0]), FileDescriptor(ends[1])};
}

Socket accept_locally(const Socket& listener, const Deadline& deadline) {
  while (true) {
    listener.await(POLLIN, deadline);
    std::optional<Socket> socket = listener.try_accept();
    if (socket && peer_is_same_user(*socket)) return std::move(*socket);
  }
}

void send_file(const Socket& socket, const FileDescriptor& file, const Deadline& deadline) {
  FileMessage message;
  cmsghdr* const control = CMSG_FIRSTHDR(message.get());
  control->cmsg_level = SOL_SOCKET;
  control->cmsg_type = SCM_RIGHTS;
  control->cmsg_len = CMSG_LEN(sizeof(int));
  const int fd = file.get();
  std::memcpy(CMSG_DATA(control), &fd, sizeof(fd));
  do {
    socket.await(POLLOUT, deadline);
  } while (Socket::transferred(
               sendmsg(socket.descriptor(), message.get(), MSG_NOSIGNAL | MSG_DONTWAIT)) == 0);
}

FileDescriptor receive_file(const Socket& socket, const Deadline& deadline) {
  FileMessage message;
  do {
    socket.await(POLLIN, deadline);
  } while (Socket::transferred(
               recvmsg(socket.descriptor(), message.get(), MSG_CMSG_CLOEXEC | MSG_DONTWAIT)) == 0);
  const cmsghdr* const control = CMSG_FIRSTHDR(message.get());
  if (control == nullptr || control->cmsg_type != SCM_RIGHTS) {
    throw Error(Status::system_error, concat("no file came with ", deadline.waiting_for,
                                             "; is this process at its limit of open files?"));
  }
  int fd = -1;
  std::memcpy(&fd, CMSG_DATA(control), sizeof(fd));
  return FileDescriptor(fd);
}

}  // namespace hvd
