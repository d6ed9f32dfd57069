#include "engine/executor.h"

#include <algorithm>
#include <numeric>

#include "engine/adasum.h"
#include "trace/log.h"

namespace hvd {
namespace {

int position_in(const Members& members, int rank) {
  return static_cast<int>(std::find(members.begin(), members.end(), rank) - members.begin());
}

Reduction reduction_of(const Call& call, DType dtype, size_t ranks) {
  const int divisor = call.op == ReduceOp::average ? static_cast<int>(ranks) : 1;
  return {dtype, call.op, divisor, call.prescale, call.postscale};
}

void add(std::atomic<uint64_t>& counter, size_t amount) {
  counter.store(counter.load(std::memory_order_relaxed) + amount, std::memory_order_relaxed);
}

// One list of pieces for each rank of a set.
class PerRank {
 public:
  explicit PerRank(size_t ranks) : lists_(ranks) {}

  // Cuts a tensor, which may be null, into each rank's rows.
  void add(std::byte* data, std::span<const int64_t> rows_by_rank, size_t row_bytes) {
    for (size_t rank = 0; rank < lists_.size(); ++rank) {
      const size_t bytes = static_cast<size_t>(rows_by_rank[rank]) * row_bytes;
      lists_[rank].push_back({data, bytes});
      if (data != nullptr) data += bytes;
    }
  }

  [[nodiscard]] std::vector<Pieces> lists() const { return {lists_.begin(), lists_.end()}; }

 private:
  std::vector<std::vector<Piece>> lists_;
};

// rows[r][column] for each rank r.
std::vector<int64_t> column_of(const Decision& decision, size_t column) {
  std::vector<int64_t> values;
  values.reserve(decision.rows.size());
  for (const auto& rows : decision.rows) values.push_back(rows.empty() ? 0 : rows[column]);
  return values;
}

}  // namespace

Executor::Executor(int rank, const std::vector<Members>& process_sets,
                   std::unique_ptr<Backend> backend, size_t fusion_threshold)
    : rank_(rank), backend_(std::move(backend)), fusion_threshold_(fusion_threshold) {
  for (size_t id = 0; id < process_sets.size(); ++id) {
    connect(static_cast<int>(id), process_sets[id]);
  }
}

void Executor::connect(int process_set, Members members) {
  if (!std::binary_search(members.begin(), members.end(), rank_)) return;
  auto communicator = backend_->connect(process_set, members);
  const int position = position_in(members, rank_);
  groups_.emplace(process_set, Group{std::move(members), position, std::move(communicator)});
}

hvd_counters Executor::counters() const {
  return {operation_count_.load(std::memory_order_relaxed),
          call_count_.load(std::memory_order_relaxed), byte_count_.load(std::memory_order_relaxed)};
}

void Executor::run(std::span<const Decision> decisions, std::span<Operation* const> operations) {
  decisions_ = decisions;
  operations_ = operations;
  fuse(decisions, rank_, fusion_threshold_, batches_);
  for (const Batch& batch : batches_) run_batch(batch);

  for (size_t i = 0; i < decisions.size(); ++i) {
    const Decision& decision = decisions[i];
    if (operations[i] == nullptr || decision.outcome.status != Status::ok) continue;
    add(operation_count_, 1);
    if (decision.signature.call.collective == Collective::add_process_set) {
      const auto ranks = decision.signature.tensors()[0].shape;
      connect(decision.value, Members(ranks.begin(), ranks.end()));
    } else if (decision.signature.call.collective == Collective::remove_process_set) {
      groups_.erase(decision.value);
    }
  }
}

void Executor::run_batch(const Batch& batch) {
  const Decision& first = decision_of(batch.items[0]);
  const Collective collective = first.signature.call.collective;
  if (log_enabled(LogLevel::trace)) {
    log(LogLevel::trace, describe(collective, first.key), ": ", batch.items.size(), " tensors, ",
        batch.bytes, " bytes");
  }
  Group& group = groups_.at(process_set_of(first.key));
  inputs_.clear();
  outputs_.clear();
  if (collective == Collective::allreduce) allreduce(batch, group);
  if (collective == Collective::broadcast) broadcast(batch, group);
  if (collective == Collective::allgather) allgather(batch, group);
  if (collective == Collective::reducescatter) reducescatter(batch, group);
  if (collective == Collective::alltoall) alltoall(batch.items[0], group);
  staging_.finish();
  add(call_count_, 1);
  add(byte_count_, batch.bytes);
}

const LocalTensor* Executor::tensor_of(const Batch::Item& item) const {
  const Operation* const operation = operations_[item.decision];
  return operation == nullptr ? nullptr : &operation->tensors[item.tensor];
}

Piece Executor::input_of(const Batch::Item& item) {
  const LocalTensor* const tensor = tensor_of(item);
  if (tensor == nullptr) return {nullptr, item.spec.bytes()};
  return staging_.input(*tensor, item.spec.dtype, decision_of(item).same_layout);
}

std::byte* Executor::allocate_result(const Batch::Item& item, std::vector<int64_t> rows_by_rank) {
  Operation* const operation = operations_[item.decision];
  if (operation == nullptr) return nullptr;
  operation->results.resize(operation->tensors.size());
  Result& result = operation->results[item.tensor];
  const int64_t rows = std::accumulate(rows_by_rank.begin(), rows_by_rank.end(), int64_t{0});
  result.data = allocate_buffer(static_cast<size_t>(rows) * item.spec.row_bytes());
  result.dtype = item.spec.dtype;
  result.shape.assign(item.spec.shape.begin(), item.spec.shape.end());
  result.shape[0] = rows;
  result.rows_by_rank = std::move(rows_by_rank);
  return result.data.get();
}

void Executor::allreduce(const Batch& batch, Group& group) {
  for (const Batch::Item& item : batch.items) {
    const Piece input = inputs_.emplace_back(input_of(item));
    const LocalTensor* const tensor = tensor_of(item);
    outputs_.push_back(
        tensor == nullptr
            ? input
            : staging_.output(*tensor, item.spec.dtype, decision_of(item).same_layout, input.data));
  }
  staging_.separate(inputs_, outputs_);
  const Decision& first = decision_of(batch.items[0]);
  const size_t ranks = group.members.size();
  const Reduction reduction = reduction_of(first.signature.call, batch.items[0].spec.dtype, ranks);
  if (reduction.op == ReduceOp::adasum) {
    return adasum(*group.communicator, group.position, static_cast<int>(ranks), inputs_, outputs_,
                  reduction);
  }
  contributors_.clear();
  for (size_t i = 0; i < ranks; ++i) {
    if (!first.joined.contains(group.members[i])) contributors_.push_back(static_cast<int>(i));
  }
  group.communicator->allreduce(inputs_, outputs_, reduction, contributors_);
}

void Executor::broadcast(const Batch& batch, Group& group) {
  const int root = decision_of(batch.items[0]).signature.call.root;
  for (const Batch::Item& item : batch.items) {
    const LocalTensor& tensor = *tensor_of(item);
    const Piece input = root == rank_ ? inputs_.emplace_back(input_of(item)) : Piece{};
    if (root == rank_ && tensor.output == tensor.input) continue;
    const Piece output = outputs_.emplace_back(
        staging_.output(tensor, item.spec.dtype, decision_of(item).same_layout, input.data));
    if (root == rank_ && output.data != input.data) copy_pieces({&input, 1}, {&output, 1});
  }
  group.communicator->broadcast(root == rank_ ? inputs_ : outputs_,
                                position_in(group.members, root));
}

void Executor::allgather(const Batch& batch, Group& group) {
  PerRank outputs(group.members.size());
  for (const Batch::Item& item : batch.items) {
    inputs_.push_back(input_of(item));
    const std::vector<int64_t> rows = column_of(decision_of(item), item.tensor);
    outputs.add(allocate_result(item, rows), rows, item.spec.row_bytes());
  }
  group.communicator->allgather(inputs_, outputs.lists());
}

void Executor::reducescatter(const Batch& batch, Group& group) {
  const size_t ranks = group.members.size();
  PerRank inputs(ranks);
  for (const Batch::Item& item : batch.items) {
    const auto [each, extra] = std::div(item.spec.shape[0], static_cast<int64_t>(ranks));
    std::vector<int64_t> rows(ranks, each);
    std::fill_n(rows.begin(), extra, each + 1);
    inputs.add(input_of(item).data, rows, item.spec.row_bytes());
    const int64_t mine = rows[static_cast<size_t>(group.position)];
    outputs_.push_back(
        {allocate_result(item, {mine}), static_cast<size_t>(mine) * item.spec.row_bytes()});
  }
  const Batch::Item& first = batch.items[0];
  group.communicator->reducescatter(
      inputs.lists(), outputs_,
      reduction_of(decision_of(first).signature.call, first.spec.dtype, ranks));
}

void Executor::alltoall(const Batch::Item& item, Group& group) {
  const Decision& decision = decision_of(item);
  const auto position = static_cast<size_t>(group.position);
  const size_t row_bytes = item.spec.row_bytes();
  PerRank inputs(group.members.size());
  inputs.add(input_of(item).data, decision.rows[position], row_bytes);
  PerRank outputs(group.members.size());
  const std::vector<int64_t> received = column_of(decision, position);
  outputs.add(allocate_result(item, received), received, row_bytes);

  int64_t most_rows = 0;
  for (const auto& rows : decision.rows) most_rows = std::max(most_rows, std::ranges::max(rows));
  group.communicator->alltoall(inputs.lists(), outputs.lists(),
                               static_cast<size_t>(most_rows) * row_bytes);
}

}  // namespace hvd
