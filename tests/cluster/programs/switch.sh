# A testbed's bridge.
# It keeps its namespaces until its input closes, as it does even if the tests are killed.
set -e
ip link add switch type bridge
ip link set switch up
echo ready
read -r _ || true
