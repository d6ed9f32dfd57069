#include "base/process.h"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <set>

#include "base/settings.h"
#include "base/text.h"

namespace hvd {
namespace {

// As "NAME=value". Empty for another user's process, such as a scheduler's daemon.
std::set<std::string> starting_environment(pid_t process) {
  std::ifstream file(concat("/proc/", process, "/environ"));
  std::set<std::string> entries;
  for (std::string entry; std::getline(file, entry, '\0');) entries.insert(entry);
  return entries;
}

}  // namespace

std::vector<pid_t> ancestors() {
  std::vector<pid_t> line;
  for (pid_t process = getppid(); process > 0;) {
    line.push_back(process);
    std::ifstream status(concat("/proc/", process, "/status"));
    std::string word;
    while (status >> word && word != "PPid:") {
    }
    if (!(status >> process)) break;
  }
  return line;
}

size_t generations_sharing(std::span<const char* const> variables) {
  std::vector<pid_t> line = ancestors();
  line.insert(line.begin(), getpid());
  const auto differs = [variables](pid_t process) {
    const std::set<std::string> entries = starting_environment(process);
    return std::ranges::any_of(variables, [&](const char* name) {
      const auto value = environment_variable(name);
      return value && !entries.contains(concat(name, "=", *value));
    });
  };
  return static_cast<size_t>(std::ranges::find_if(line, differs) - line.begin());
}

void make_room_for(size_t sockets) {
  constexpr rlim_t kUsualLimit = 1024;
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = std::clamp<rlim_t>(kUsualLimit + sockets, limit.rlim_cur, limit.rlim_max);
  setrlimit(RLIMIT_NOFILE, &limit);  // If this fails, so will a socket, and say why.
}

}  // namespace hvd
