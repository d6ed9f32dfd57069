#include "backends/mpi/library.h"

#include <dlfcn.h>
#include <link.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>

#include "backends/plugins.h"
#include "base/error.h"
#include "base/settings.h"

namespace hvd {
namespace {

namespace fs = std::filesystem;

struct Name {
  std::string_view family;
  const char* file;
};
constexpr auto kNames = std::to_array<Name>(
    {{"openmpi", "libmpi.so.40"}, {"mpich", "libmpi.so.12"}, {"mpich", "libmpich.so.12"}});

// One that the script has loaded, as by importing mpi4py. A second would clash with it.
std::optional<std::string> loaded_library() {
  std::optional<std::string> found;
  const auto look = [](dl_phdr_info* library, size_t /*size*/, void* result) {
    const std::string name = fs::path(library->dlpi_name).filename();
    for (const char* start : {"libmpi.so", "libmpich.so", "libmpi_gnu", "libmpi_cray"}) {
      if (!name.starts_with(start)) continue;
      *static_cast<std::optional<std::string>*>(result) = library->dlpi_name;
      return 1;
    }
    return 0;
  };
  dl_iterate_phdr(look, &found);
  return found;
}

// Where the mpirun that started this process is installed. No other library is sure to understand
// it.
std::optional<fs::path> launchers_prefix() {
  constexpr auto kPrograms = std::to_array<std::string_view>(
      {"orterun", "orted", "prte", "prted", "prterun", "hydra_pmi_proxy", "mpirun", "mpiexec"});
  for (int process = getppid(); process > 1;) {
    std::error_code ignored;
    const fs::path program = fs::read_symlink(concat("/proc/", process, "/exe"), ignored);
    if (std::ranges::find(kPrograms, program.filename().native()) != kPrograms.end()) {
      return program.parent_path().parent_path();
    }
    std::ifstream status(concat("/proc/", process, "/status"));
    std::string word;
    while (status >> word && word != "PPid:") {
    }
    if (!(status >> process)) break;
  }
  return std::nullopt;
}

std::vector<std::string> candidates(std::string_view family) {
  if (const auto loaded = loaded_library()) return {*loaded};
  if (const auto chosen = environment_variable("HOROVOD_MPI_LIBRARY")) return {*chosen};
  // Else that of our own Python environment: PREFIX/lib/pythonX.Y/site-packages/horovod/lib.
  const fs::path prefix =
      launchers_prefix().value_or((library_folder() / "../../../../..").lexically_normal());
  std::vector<std::string> near;
  std::vector<std::string> anywhere;
  for (const Name& name : kNames) {
    if (family.empty() ? why_not_built(name.family).has_value() : family != name.family) continue;
    anywhere.emplace_back(name.file);
    for (const char* folder : {"lib", "lib64", "lib/release"}) {
      std::error_code ignored;
      const fs::path path = prefix / folder / name.file;
      if (fs::exists(path, ignored)) near.push_back(path);
    }
  }
  near.insert(near.end(), anywhere.begin(), anywhere.end());
  return near;
}

MpiLibrary load(std::string_view wanted) {
  if (const auto reason = why_not_built(wanted.empty() ? "mpi" : wanted)) {
    throw_invalid("init: this job needs MPI, but ", *reason);
  }
  std::vector<std::string> failures;
  for (const std::string& path : candidates(wanted)) {
    // Global, since the plugin and the library's own components take their symbols from it.
    void* const library = dlopen(path.c_str(), RTLD_NOW | RTLD_GLOBAL);
    void* const symbol = library == nullptr ? nullptr : dlsym(library, "MPI_Init_thread");
    if (symbol == nullptr) {
      failures.emplace_back(dlerror());  // NOLINT(concurrency-mt-unsafe): it is per thread.
      continue;
    }
    Dl_info where{};
    dladdr(symbol, &where);
    const char* const family =
        dlsym(library, "ompi_mpi_comm_world") != nullptr ? "openmpi" : "mpich";
    if (!wanted.empty() && wanted != family) {
      throw_invalid("init: the job was started by the mpirun of ", wanted, ", but ",
                    where.dli_fname, " belongs to ", family,
                    "; use the mpirun that goes with that library");
    }
    return {where.dli_fname, static_cast<const MpiPlugin*>(open_plugin(family))};
  }
  throw_invalid("init: this job needs MPI, but no MPI library can be loaded (",
                join(failures, "; "),
                "); install MPI on every host, or set HOROVOD_MPI_LIBRARY to its libmpi");
}

}  // namespace

const MpiLibrary& load_mpi(std::string_view family) {
  // Never destroyed, since MPI is finalized while the process exits.
  static const auto* const kLibrary = new MpiLibrary(load(family));  // NOLINT(*-owning-memory)
  return *kLibrary;
}

}  // namespace hvd
