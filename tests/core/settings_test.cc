#include "base/settings.h"

#include <gmock/gmock.h>

#include "base/error.h"

namespace hvd {
namespace {

TEST(Settings, ReadsValuesAsPeopleWriteThem) {
  EXPECT_EQ(parse_setting("HOROVOD_FUSION_THRESHOLD", " 1e6\n"), 1e6);
  EXPECT_EQ(parse_setting("HOROVOD_FUSION_THRESHOLD", "4096.0"), 4096);
  EXPECT_EQ(parse_setting("HOROVOD_LOG_HIDE_TIME", "True"), 1);
  EXPECT_EQ(parse_setting("HOROVOD_LOG_HIDE_TIME", "off"), 0);
  EXPECT_EQ(parse_setting("HOROVOD_LOG_LEVEL", "DEBUG"), 1);
  EXPECT_EQ(parse_setting("HOROVOD_GLOO_IFACE", "eth0, ib0"), 2);
}

TEST(Settings, EveryBadValueIsNamed) {
  for (const hvd_setting& row : setting_table()) {
    EXPECT_NO_THROW(parse_setting(row.variable, row.default_value));
    if (row.type == std::string_view("text") || row.type == std::string_view("list")) continue;
    for (const char* text : {"banana", "-1", "64MB", "nan", "1e400", " "}) {
      EXPECT_THAT([&] { parse_setting(row.variable, text); },
                  testing::ThrowsMessage<Error>(
                      testing::StartsWith(concat(row.variable, " is '", text, "'; "))));
    }
  }
  EXPECT_THROW(parse_setting("HOROVOD_FUSION_THRESHOLD", "0.5"), Error);
  EXPECT_THROW(parse_setting("HOROVOD_GLOO_IFACE", "eth0,,eth1"), Error);
  EXPECT_THROW(parse_setting("HOROVOD_THREAD_AFFINITY", "0,one"), Error);
}

}  // namespace
}  // namespace hvd
