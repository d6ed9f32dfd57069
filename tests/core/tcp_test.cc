#include "net/tcp.h"

#include <gmock/gmock.h>

#include <future>

#include "base/error.h"
#include "base/hmac.h"

namespace hvd {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;

Deadline within(Duration limit) { return {Clock::now() + limit, "the test", nullptr}; }

// The first two are RFC 4231's cases 2 and 6. The others end on either side of the padding's limit.
TEST(Hmac, GivesTheStandardsValues) {
  EXPECT_EQ(hmac("Jefe", "what do ya want for nothing?"),
            "5bdcc146bf60754e6a042426089575c75a003f089d2739839dec58b964ec3843");
  EXPECT_EQ(
      hmac(std::string(131, '\xaa'), "Test Using Larger Than Block-Size Key - Hash Key First"),
      "60e431591ee0b67f0d8a26aacbf5b77f8e0bc6213728c5140546040f0ee37f54");
  EXPECT_EQ(hmac("", std::string(55, 'a')),
            "8082d3d2e0b44217d7a70154740664a9c0dc59bdd06044aa65d20656bce750cf");
  EXPECT_EQ(hmac(std::string(64, 'k'), std::string(56, 'a')),
            "f786c3cc682a86e4ba7987cf43bccefa04b9824f75e1456f9ed4c656d1f6cc62");
}

// The kernel completes a connection to a frozen process, as it does here with no accept().
TEST(Dial, TellsASilentListenerFromAClosedPort) {
  const auto own = loopback_address();
  const AuthListener silent(own, "key");
  const std::string closed = AuthListener(own, "key").endpoints();
  const auto failure = [&](const std::string& endpoints) -> Outcome {
    try {
      dial(endpoints, own, "key", "", within(1s));
      return {};
    } catch (const Error& error) {
      return error.outcome();
    }
  };
  EXPECT_EQ(failure(closed).status, Status::peer_lost);
  const Outcome outcome = failure(closed + "," + silent.endpoints());
  EXPECT_EQ(outcome.status, Status::timed_out);
  EXPECT_THAT(outcome.message, HasSubstr(silent.endpoints() + ": connected, but no answer"));
}

TEST(AuthListener, AdmitsOnlyTheCallerWithItsKeyPastStrangersAndWrongAddresses) {
  const auto own = loopback_address();
  AuthListener listener(own, "key");
  AuthListener other(own, "another job's key");
  const std::string closed = AuthListener(own, "key").endpoints();
  auto admitted = std::async([&] { return listener.accept(within(60s)); });
  std::atomic<bool> done{false};
  auto refused = std::async([&] {
    const Deadline until_done{Clock::now() + 60s, "nobody", [&] { return done.load(); }};
    EXPECT_THROW(other.accept(until_done), Error);
  });

  const IpAddress address = IpAddress::resolve(listener.endpoints())[0];
  std::vector<Socket> strangers;
  for (const Frame& words :
       std::vector<Frame>{{"nonce"}, {"proof", "greeting"}, {std::string(9999, 'x')}}) {
    Socket& stranger = strangers.emplace_back(Socket::open(AF_INET));
    ASSERT_EQ(connect(stranger.descriptor(), address.get(), address.size()), 0);
    stranger.send(words, within(60s));
  }
  strangers[0].receive(within(60s));
  strangers[0].send({std::string(64, '0'), "a forged greeting"}, within(60s));
  EXPECT_THAT([&] { dial(closed + "," + listener.endpoints(), own, "a guess", "", within(60s)); },
              testing::ThrowsMessage<Error>(testing::AllOf(
                  HasSubstr(closed + ": Connection refused"), HasSubstr("has another key"))));

  Socket caller = dial(concat(closed, ",", other.endpoints(), ",", listener.endpoints()), own,
                       "key", "hello", within(60s));
  AuthListener::Client client = admitted.get();
  EXPECT_EQ(client.greeting, "hello");
  caller.send({"a", "", "b"}, within(60s));
  EXPECT_EQ(client.socket.receive(within(60s)), (Frame{"a", "", "b"}));
  done = true;
  refused.get();
}

TEST(Addresses, AnInterfaceThatIsNotThereIsNamed) {
  EXPECT_EQ(own_addresses(std::vector<std::string>{"absent0", "lo"})[0].address.host(),
            "127.0.0.1");
  EXPECT_THAT(
      [] { own_addresses(std::vector<std::string>{"absent0"}); },
      testing::ThrowsMessage<Error>(HasSubstr("names absent0, but this host's interfaces")));
}

}  // namespace
}  // namespace hvd
