// Unix sockets with abstract names: they leave no file, and no network reaches them. Both ends make
// sure that the other is run by the same user.
#pragma once

#include "net/socket.h"

namespace hvd {

Socket listen_locally(const std::string& name);
Socket connect_locally(const std::string& name);

// A name that exists for as long as the descriptor, and only in this network namespace.
FileDescriptor open_beacon(const std::string& name);
bool reaches_beacon(const std::string& name);

// The two ends of a new connection, of which one is to be sent to another process.
std::pair<FileDescriptor, FileDescriptor> local_pair();

// Drops connections from other users.
Socket accept_locally(const Socket& listener, const Deadline& deadline);

void send_file(const Socket& socket, const FileDescriptor& file, const Deadline& deadline);
FileDescriptor receive_file(const Socket& socket, const Deadline& deadline);

}  // namespace hvd
