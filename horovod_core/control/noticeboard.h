// Where a world's first rank says how to reach it, when the launcher does not.
#pragma once

#include <horovod/horovod.h>

#include <memory>
#include <optional>
#include <string>

namespace hvd {

// No method waits for a notice. One that is read may be out of date.
class Noticeboard {
 public:
  virtual ~Noticeboard() = default;

  virtual void post(const std::string& name, const std::string& text) = 0;
  virtual std::optional<std::string> read(const std::string& name) = 0;
  [[nodiscard]] virtual std::string describe() const = 0;
};

// Files that only this user can read, which are removed when the board is destroyed.
std::unique_ptr<Noticeboard> board_in_folder(const std::string& folder);
// Such files in ~/.horovod; and for a job on one host also in /tmp, since a home may be read-only,
// or missing from a container.
std::unique_ptr<Noticeboard> board_in_usual_folders(bool one_host);

std::unique_ptr<Noticeboard> board_in_torchrun_store(hvd_store store);

}  // namespace hvd
