// Links against the installed library with only a host compiler, and needs no GPU to run.
#include <freenorm/freenorm.h>

int main() {
  const freenorm::Status status = freenorm::linear_norm({.norm = {.eps = -1}}, {}, nullptr);
  return status.message.starts_with("norm.eps") ? 0 : 1;
}
