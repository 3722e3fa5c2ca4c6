#include "common/plan.h"

#include <cstdlib>
#include <cstring>
#include <map>
#include <string_view>

#include "common/device.h"

namespace qlinear {
namespace {

std::map<std::pair<std::string_view, DType>, Launcher>& launchers() {
  static std::map<std::pair<std::string_view, DType>, Launcher> by_name;
  return by_name;
}

// The rest of the last line whose smallest M is at most `m`.
const char* find_choice(const char* line, int m) {
  const char* choice = nullptr;
  while (line != nullptr) {
    char* rest;
    if (std::strtol(line, &rest, 10) > m || *rest != ' ') break;
    choice = rest + 1;
    line = std::strchr(choice, '\n');
  }
  require(choice != nullptr, "the plan has no kernel for this M");
  return choice;
}

}  // namespace

Registration::Registration(const char* name, DType activations, Launcher launcher) {
  launchers()[{name, activations}] = launcher;
}

void run_plan(const std::string& plan, DType activations, const Problem& problem, int device, cudaStream_t stream) {
  const char* choice = find_choice(plan.c_str(), problem.m);
  const std::string_view name(choice, std::strcspn(choice, " "));
  const auto launcher = launchers().find({name, activations});
  require(launcher != launchers().end(), "the plan names a kernel that this build lacks; reinstall qlinear");

  char* cursor = const_cast<char*>(choice + name.size());
  const auto next_number = [&] { return int(std::strtol(cursor, &cursor, 10)); };
  const Launch launch{next_number(), next_number(), next_number(), stream, device};
  require(launch.warps > 0 && launch.splits > 0 && launch.residents > 0, "malformed plan");
  launcher->second(problem, launch);
}

}  // namespace qlinear
