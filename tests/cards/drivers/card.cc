// No kernel computes. The only real bytes are those that the host sends through a gather or a broadcast.
#include "card.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <map>
#include <mutex>
#include <string>

namespace {

// The most that txl.runtime.ranks sends at once. Larger buffers are never touched, so they take no real memory.
constexpr size_t MOST_CARRIED = 16 << 20;

std::string variable(const char *name, const char *otherwise) {
  const char *value = getenv(name);
  return value ? value : otherwise;
}

struct Memory {
  std::mutex lock;
  std::map<const char *, size_t> blocks;
  std::atomic<size_t> used{0};
  std::atomic<const void *> last_result{nullptr};  // of the latest gather or broadcast

  bool holds(const void *address) {
    std::lock_guard<std::mutex> guard(lock);
    auto after = blocks.upper_bound(static_cast<const char *>(address));
    return after != blocks.begin() && address < (--after)->first + after->second;
  }
};
Memory &memory = *new Memory;  // MindSpore frees card memory after static destructors have run

// True or 1.0, so that a step's report reads as finite and applied.
void make_up_result(void *to, size_t size) {
  if (size % sizeof(float)) memset(to, 1, size);
  else std::fill_n(static_cast<float *>(to), size / sizeof(float), 1.0f);
}

int open_trace() {
  const char *folder = getenv("STANDIN_TRACES");
  if (!folder || variable("MS_ROLE", "") == "MS_SCHED") return -1;
  std::string path = std::string(folder) + "/rank" + variable("MS_NODE_ID", "0") + ".txt";
  return open(path.c_str(), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0644);
}

// Ranks meet through files: one for each job, collective and rank. The scheduler's port tells jobs apart.
std::string letter(long number, int rank) {
  return variable("STANDIN_TRACES", ".") + "/job" + variable("MS_SCHED_PORT", "") + "." + std::to_string(number) +
         ".from" + std::to_string(rank);
}

void post(const std::string &path, const std::string &text) {
  std::ofstream(path + ".part", std::ios::binary) << text;
  rename((path + ".part").c_str(), path.c_str());
}

std::string await(const std::string &path) {
  while (access(path.c_str(), F_OK)) usleep(2000);
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

}  // namespace

void trace(const char *format, ...) {
  static const int file = open_trace();
  if (file < 0) return;
  char line[4096];
  va_list details;
  va_start(details, format);
  int length = std::min<int>(vsnprintf(line, sizeof line, format, details), sizeof line - 1);
  va_end(details);
  line[length] = '\n';
  if (write(file, line, length + 1) < 0) abort();
}

void trace_call(const char *name) { trace("%s", name); }

bool told_to_fail(const char *name) { return variable("STANDIN_FAILS", "") == name; }

int card_count() { return std::stoi(variable("STANDIN_CARDS", "1")); }
size_t card_capacity() { return std::stod(variable("STANDIN_GIB", "80")) * (1 << 30); }
size_t card_free_bytes() { return card_capacity() - memory.used; }

bool card_charge(long bytes) {
  if (memory.used + bytes > card_capacity()) return false;
  memory.used += bytes;
  return true;
}

void *card_reserve(size_t size) {
  void *block = mmap(nullptr, size + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (block == MAP_FAILED) return nullptr;
  madvise(block, size, MADV_NOHUGEPAGE);
  std::lock_guard<std::mutex> guard(memory.lock);
  memory.blocks[static_cast<char *>(block)] = size;
  return block;
}

void *card_allocate(size_t size) { return card_charge(size) ? card_reserve(size) : nullptr; }

void card_release(void *block) {
  std::lock_guard<std::mutex> guard(memory.lock);
  auto found = memory.blocks.find(static_cast<char *>(block));
  if (found == memory.blocks.end()) return;
  munmap(block, found->second + 1);
  memory.used -= found->second;
  memory.blocks.erase(found);
}

void card_copy(void *to, const void *from, size_t size) {
  static const bool among_ranks = card_count() > 1;
  bool to_card = memory.holds(to), from_card = memory.holds(from);
  trace("%s %zu", to_card == from_card ? "copy" : to_card ? "upload" : "download", size);
  if (to_card) {
    if (among_ranks && size <= MOST_CARRIED) memmove(to, from, size);
  } else if (!from_card || memory.last_result.exchange(nullptr) == from) {
    memmove(to, from, size);
  } else {
    make_up_result(to, size);
  }
}

void *new_handle() {
  static std::atomic<long> latest{0x1000};
  return reinterpret_cast<void *>(latest += 16);
}

bool take_part(const Group *group, Collective call, const void *sent, void *received) {
  static const bool alone = getenv("STANDIN_ALONE");  // the other ranks are taken to send what this one does
  static long made = 0;
  std::string name = call.name, heading = name + " " + call.type + " " + std::to_string(call.bytes);
  trace("%s", heading.c_str());
  heading += "\n";

  bool gathers = name == "AllGather", carries = (gathers || name == "Broadcast") && call.bytes <= MOST_CARRIED;
  std::string own = heading + std::string(static_cast<const char *>(sent), carries ? call.bytes : 0);
  long number = made++;
  if (!alone) post(letter(number, group->rank), own);
  for (int rank = 0; rank < group->size; rank++) {
    std::string text = alone ? own : await(letter(number, rank));
    if (text.compare(0, heading.size(), heading)) return false;
    if (carries && (gathers || rank == call.root))
      text.copy(static_cast<char *>(received) + gathers * rank * call.bytes, call.bytes, heading.size());
  }
  if (!alone && number) unlink(letter(number - 1, group->rank).c_str());  // every rank has read it by now
  memory.last_result = carries ? received : nullptr;
  return true;
}
