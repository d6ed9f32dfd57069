// A key-value store in which rank 0 publishes its addresses, when the launcher does not give them.
#pragma once

#include <horovod/horovod.h>

#include <memory>
#include <optional>
#include <string>

namespace hvd {

// No method blocks until an entry exists. An entry that is read may be stale.
class RendezvousStore {
 public:
  virtual ~RendezvousStore() = default;

  virtual void post(const std::string& name, const std::string& text) = 0;
  virtual std::optional<std::string> read(const std::string& name) = 0;
  [[nodiscard]] virtual std::string describe() const = 0;
};

// Files that only this user can read, which are removed when the store is destroyed.
std::unique_ptr<RendezvousStore> make_file_store(const std::string& folder);
// Such files in ~/.horovod; and for a job on one host also in /tmp, since a home may be read-only,
// or missing from a container.
std::unique_ptr<RendezvousStore> make_default_file_store(bool one_host);

std::unique_ptr<RendezvousStore> make_torchrun_store(hvd_store store);

}  // namespace hvd
