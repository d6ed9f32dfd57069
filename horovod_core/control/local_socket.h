#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/resources.h"
#include "base/waiting.h"
#include "control/controller.h"

namespace hvd {

// When a wait on a socket ends, and what it is called if it does.
struct Patience {
  Clock::time_point deadline;
  std::string waiting_for;
  InterruptCheck interrupted;
};

// A Unix stream socket with an abstract name: it leaves no file, and no network reaches it. Both
// ends make sure that the other is run by the same user. It carries frames, each a list of byte
// strings. One thread uses it at a time.
class LocalSocket {
 public:
  static LocalSocket listen(const std::string& name);
  static LocalSocket connect(const std::string& name);

  // Drops connections from other users.
  [[nodiscard]] LocalSocket accept(const Patience& patience) const;

  void send(const std::vector<std::string>& fields, const Patience& patience) const;
  [[nodiscard]] std::vector<std::string> receive(const Patience& patience) const;

  void send_file(const FileDescriptor& file, const Patience& patience) const;
  [[nodiscard]] FileDescriptor receive_file(const Patience& patience) const;

  // Ends the connection, even if a forked child still holds it.
  void hang_up() const;

 private:
  explicit LocalSocket(FileDescriptor socket) : socket_(std::move(socket)) {}

  [[nodiscard]] bool peer_is_same_user() const;
  void await(short event, const Patience& patience) const;
  [[nodiscard]] std::string read(size_t size, const Patience& patience) const;

  FileDescriptor socket_;
};

}  // namespace hvd
