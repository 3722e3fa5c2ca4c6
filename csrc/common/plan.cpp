#include "common/plan.h"

#include <cstdlib>
#include <cstring>
#include <map>
#include <string_view>
#include <tuple>

namespace qlinear {
namespace {

using Key = std::tuple<std::string_view, DType, bool, DType>;

Key key_of(std::string_view name, Signature signature) {
  return {name, signature.weight, signature.tiled, signature.output};
}

std::map<Key, Entry>& entries() {
  static std::map<Key, Entry> registered;
  return registered;
}

// The rest of the last entry whose smallest M is at most `m`.
const char* find_choice(const char* entry, int m) {
  const char* choice = nullptr;
  while (entry != nullptr) {
    char* rest;
    if (std::strtol(entry, &rest, 10) > m || *rest != ' ') break;
    choice = rest + 1;
    entry = std::strchr(choice, ';');
    if (entry != nullptr) ++entry;
  }
  require(choice != nullptr, "the plan has no kernel for this M");
  return choice;
}

}  // namespace

Registration::Registration(const char* name, Signature signature, Entry entry) {
  entries()[key_of(name, signature)] = entry;
}

Choice look_up(const std::string& plan, Signature signature, int m, const DeviceTraits& traits) {
  const char* choice = find_choice(plan.c_str(), m);
  const std::string_view name(choice, std::strcspn(choice, " "));
  const auto found = entries().find(key_of(name, signature));
  require(found != entries().end(), "the plan names a kernel that this build lacks; reinstall qlinear");

  char* cursor = const_cast<char*>(choice + name.size());
  const auto next_number = [&] { return int(std::strtol(cursor, &cursor, 10)); };
  const Launch launch{next_number(), next_number(), next_number(), next_number(), next_number(), traits};
  require(
      launch.warps > 0 && launch.splits > 0 && launch.residents > 0 && launch.last_wave_splits > 0 && launch.teams > 0,
      "malformed plan");
  return {found->second, launch, next_number(), next_number(), next_number(), next_number()};
}

}  // namespace qlinear
