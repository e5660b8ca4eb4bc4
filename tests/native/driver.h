// Serves custom calls from a Unix socket, without Python or XLA, so that the kernels can run under
// a sanitizer or an emulator. Each buffer is an allocation of its exact size.
//
// tests/support/driver.py is the other side, and describes the messages.
#pragma once

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <stdexcept>
#include <string>
#include <vector>

#include "common/ffi/targets.h"

namespace jaxnorm::driver {

// A sanitizer's launcher may use the streams that this process was given.
inline void use_as_standard_streams(std::string_view socket_path) {
  sockaddr_un address = {};
  address.sun_family = AF_UNIX;
  socket_path.copy(address.sun_path, sizeof address.sun_path - 1);
  const int connection = socket(AF_UNIX, SOCK_STREAM, 0);
  if (connect(connection, reinterpret_cast<sockaddr*>(&address), sizeof address) != 0) {
    throw std::runtime_error("the argument must be the path of a listening socket");
  }
  dup2(connection, STDIN_FILENO);
  dup2(connection, STDOUT_FILENO);
}

inline void read_bytes(void* target, size_t size) {
  if (size > 0 && std::fread(target, size, 1, stdin) != 1) throw std::runtime_error("input ended");
}

inline int64_t read_number() {
  int64_t number;
  read_bytes(&number, sizeof number);
  return number;
}

inline std::string read_string() {
  std::string text(read_number(), 0);
  read_bytes(text.data(), text.size());
  return text;
}

inline void write_string(std::string_view text) {
  const int64_t size = text.size();
  std::fwrite(&size, sizeof size, 1, stdout);
  std::fwrite(text.data(), 1, size, stdout);
}

class Attributes {
 public:
  Attributes() {
    for (int64_t count = read_number(); count > 0; --count) {
      Entry& entry = entries_.emplace_back(Entry{read_string(), read_number(), read_string()});
      entry.name_span = {entry.name.data(), entry.name.size()};
      entry.text = {entry.value.data(), entry.value.size()};
      entry.scalar = {static_cast<XLA_FFI_DataType>(entry.dtype), entry.value.data()};
      const bool is_text = entry.dtype == XLA_FFI_DataType_INVALID;
      names_.push_back(&entry.name_span);
      types_.push_back(is_text ? XLA_FFI_AttrType_STRING : XLA_FFI_AttrType_SCALAR);
      values_.push_back(is_text ? static_cast<void*>(&entry.text) : &entry.scalar);
    }
    list = {sizeof list, nullptr, std::ssize(names_), types_.data(), names_.data(), values_.data()};
  }

  // Whether the call stops at a split row's summary, its last result.
  bool stops_early() const {
    const auto ends = [](const Entry& e) {
      return e.name == "results" && e.value.ends_with("summary");
    };
    return std::ranges::any_of(entries_, ends);
  }

  XLA_FFI_Attrs list;

 private:
  struct Entry {
    std::string name;
    int64_t dtype;
    std::string value;
    XLA_FFI_ByteSpan name_span{}, text{};
    XLA_FFI_Scalar scalar{};
  };

  std::deque<Entry> entries_;
  std::vector<XLA_FFI_AttrType> types_;
  std::vector<XLA_FFI_ByteSpan*> names_;
  std::vector<void*> values_;
};

// `List` is XLA_FFI_Args or XLA_FFI_Rets. The buffers start out uninitialised.
template <typename Backend, typename List, auto kType>
class Buffers {
 public:
  Buffers() {
    for (int64_t count = read_number(); count > 0; --count) {
      Entry& entry = entries_.emplace_back();
      const auto dtype = static_cast<XLA_FFI_DataType>(read_number());
      entry.bytes = read_number();
      entry.shape.resize(read_number());
      for (int64_t& size : entry.shape) size = read_number();
      entry.buffer = {
          sizeof entry.buffer,     nullptr,           dtype, Backend::allocate(entry.bytes),
          std::ssize(entry.shape), entry.shape.data()};
      pointers_.push_back(&entry.buffer);
    }
    types_.assign(entries_.size(), kType);
    list = {sizeof list, nullptr, std::ssize(entries_), types_.data(), pointers_.data()};
  }

  ~Buffers() {
    for (const Entry& entry : entries_) Backend::release(entry.buffer.data);
  }

  void read_contents() {
    for (const Entry& entry : entries_) {
      const std::string contents = read_string();
      Backend::copy(entry.buffer.data, contents.data(), entry.bytes);
    }
  }

  // All but the summary and the workspace: the call need not write them.
  void zero_other_results() {
    for (size_t i = 0; i + 2 < entries_.size(); ++i) {
      const std::string zeros(entries_[i].bytes, 0);
      Backend::copy(entries_[i].buffer.data, zeros.data(), zeros.size());
    }
  }

  // All but the workspace.
  void write_contents() const {
    for (size_t i = 0; i + 1 < entries_.size(); ++i) {
      std::string contents(entries_[i].bytes, 0);
      Backend::copy(contents.data(), entries_[i].buffer.data, contents.size());
      write_string(contents);
    }
  }

  List list;

 private:
  struct Entry {
    size_t bytes;
    std::vector<int64_t> shape;
    XLA_FFI_Buffer buffer;
  };

  std::deque<Entry> entries_;
  std::vector<decltype(kType)> types_;
  std::vector<void*> pointers_;
};

template <typename Backend>
void serve_one(const std::string& target) {
  Backend::clear_choices();
  for (int64_t count = read_number(); count > 0; --count) {
    const std::string name = read_string();
    Backend::choose(name, read_number());
  }
  Attributes attributes;
  Buffers<Backend, XLA_FFI_Args, XLA_FFI_ArgType_BUFFER> operands;
  Buffers<Backend, XLA_FFI_Rets, XLA_FFI_RetType_BUFFER> results;
  operands.read_contents();
  if (attributes.stops_early()) results.zero_other_results();

  std::string error = "there is no such target";
  for_each_target([&]<typename Read>(const std::string& name, Read) {
    if (name != target) return;
    try {
      typename Read::Kind call(xla::ffi::RemainingArgs(&operands.list, 0),
                               xla::ffi::RemainingRets(&results.list, 0),
                               xla::ffi::Dictionary(&attributes.list));
      const auto problem = Read::read(call);
      Backend::run(problem, call.finish());
      error = "";
    } catch (const std::exception& exception) {
      error = exception.what();
    }
  });
  write_string(error);
  if (error.empty()) results.write_contents();
  std::fflush(stdout);
}

template <typename Backend>
int serve(int count, char** arguments) {
  use_as_standard_streams(count == 2 ? arguments[1] : "");
  for (std::string target; !(target = read_string()).empty();) serve_one<Backend>(target);
  return 0;
}

}  // namespace jaxnorm::driver
