#include "api/session.h"

#include <pthread.h>

#include <algorithm>
#include <numeric>

#include "engine/request.h"

namespace hvd::session {
namespace {

struct State {
  std::mutex transition;  // Held throughout start() and stop().
  std::mutex access;      // Guards the rest. Held briefly, and across fork().
  std::shared_ptr<Engine> engine;
  hvd_place place{};
  bool forked = false;
};

// Never destroyed: other threads may still call us while the process exits.
State& state() {
  static auto* const kState = new State;  // NOLINT(cppcoreguidelines-owning-memory)
  return *kState;
}

void install_process_hooks() {
  // A child has copies of our objects but not our thread, so it must never touch or free them.
  pthread_atfork([] { state().access.lock(); }, [] { state().access.unlock(); },
                 [] {
                   state().forked = state().engine != nullptr;
                   state().access.unlock();
                 });
  if (std::atexit(stop) != 0) throw Error(Status::system_error, "init: atexit failed");
}

std::vector<Members> read_process_sets(const hvd_init_options& options, int size) {
  std::vector<Members> sets = {Members(static_cast<size_t>(size))};
  std::iota(sets[0].begin(), sets[0].end(), 0);
  for (int i = 0; options.process_sets != nullptr && i < options.process_set_count; ++i) {
    Members members = read_members(options.process_sets[i], size);
    if (std::find(sets.begin(), sets.end(), members) != sets.end()) {
      throw_invalid("init: more than one process set has exactly ", describe_ranks(members),
                    " (the global set counts); give each set once");
    }
    sets.push_back(std::move(members));
  }
  return sets;
}

Terms terms_of(const Settings& settings, const std::vector<Members>& process_sets) {
  std::string sets;
  for (size_t id = 1; id < process_sets.size(); ++id) {
    sets += concat(id > 1 ? ", " : "", describe_list(process_sets[id]));
  }
  return {
      {"HOROVOD_FUSION_THRESHOLD", concat(settings.fusion_threshold)},
      {"HOROVOD_SHM_CHUNK_BYTES", concat(settings.shm_chunk_bytes)},
      {"HOROVOD_BUCKET_BYTES", concat(static_cast<size_t>(parse_setting("HOROVOD_BUCKET_BYTES")))},
      {"process_sets", "[" + sets + "]"}};
}

[[noreturn]] void throw_not_started() {
  throw Error(Status::not_initialized, "Horovod has not been initialized; call hvd.init() first");
}

}  // namespace

void start(const hvd_init_options& options) {
  if (is_started()) return;
  const std::lock_guard transition(state().transition);
  if (is_started()) return;
  static std::once_flag hooks;
  std::call_once(hooks, install_process_hooks);

  const Settings settings = Settings::from_environment();
  InterruptCheck interrupted;
  if (options.interrupted != nullptr) {
    interrupted = [check = options.interrupted] { return check() != 0; };
  }
  const size_t world_count =
      options.world.ranks == nullptr ? 0 : static_cast<size_t>(std::max(options.world.count, 0));
  auto controller =
      make_controller({options.world.ranks, world_count}, settings.start_timeout, interrupted);
  const std::vector<Members> process_sets = read_process_sets(options, controller->size());
  Introduction introduction =
      introduce(*controller, terms_of(settings, process_sets), settings.start_timeout, interrupted);
  const hvd_place place = introduction.place;
  auto engine = std::make_shared<Engine>(settings, std::move(controller), std::move(introduction),
                                         process_sets, interrupted);
  const std::lock_guard access(state().access);
  state().engine = std::move(engine);
  state().place = place;
}

void stop() {
  if (!engine_if_usable()) return;
  const std::lock_guard transition(state().transition);
  const auto engine = engine_if_usable();
  if (!engine) return;
  engine->shut_down();
  const std::lock_guard access(state().access);
  state().engine.reset();
}

bool is_started() {
  const std::lock_guard access(state().access);
  return state().engine != nullptr;
}

hvd_place place() {
  const std::lock_guard access(state().access);
  if (!state().engine) throw_not_started();
  return state().place;
}

std::shared_ptr<Engine> engine_if_usable() {
  const std::lock_guard access(state().access);
  return state().forked ? nullptr : state().engine;
}

std::shared_ptr<Engine> engine() {
  if (auto usable = engine_if_usable()) return usable;
  if (!is_started()) throw_not_started();
  throw Error(Status::system_error,
              "this process was forked from a rank, and is not a rank itself; "
              "call collectives in the process that called init()");
}

}  // namespace hvd::session
