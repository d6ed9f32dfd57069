// What ranks say to one another. A message is a run of records, each starting with its type.
#pragma once

#include "base/wire.h"
#include "engine/signature.h"

namespace hvd {

enum class RecordType : uint8_t {
  announce,   // This rank is ready for an operation.
  blocked,    // It will announce nothing more until this operation ends.
  unblocked,  // It has stopped waiting for it.
  leave,      // It is shutting down.
};

struct Announcement {
  Signature signature;
  // This rank's own sizes. allgather: each tensor's rows. alltoall: the rows for each rank.
  std::vector<int64_t> rows;
  // Equal on ranks whose dense tensors order their elements alike; 0 if all are row-major.
  uint64_t layout = 0;
};

inline void write_announcement(std::string& message, std::string_view key,
                               const Announcement& announcement) {
  WireWriter writer(message);
  writer.value(RecordType::announce);
  writer.text(key);
  writer.value(announcement.signature.call);
  writer.values(announcement.signature.words);
  writer.values(announcement.rows);
  writer.value(announcement.layout);
}

// Reads what follows the type and the key.
inline void read_announcement(WireReader& reader, Announcement& announcement) {
  announcement.signature.call = reader.value<Call>();
  reader.values(announcement.signature.words);
  reader.values(announcement.rows);
  announcement.layout = reader.value<uint64_t>();
}

inline void write_blocked(std::string& message, std::string_view key, bool blocked) {
  WireWriter writer(message);
  writer.value(blocked ? RecordType::blocked : RecordType::unblocked);
  writer.text(key);
}

inline void write_leave(std::string& message) { WireWriter(message).value(RecordType::leave); }

}  // namespace hvd
