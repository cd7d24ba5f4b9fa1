// A thread of a kernel: a stack of its own, entered and left by explicit switches.

#include <cstddef>

constexpr size_t kStackBytes = 256 << 10;

#ifdef __x86_64__

// swapcontext makes a system call on each switch, which is a hundred times slower than this.
struct Fiber {
  void** top;

  void prepare(char* stack, size_t bytes, void (*entry)()) {
    top = reinterpret_cast<void**>(stack + bytes) - 8;
    top[6] = reinterpret_cast<void*>(entry);
    top[7] = nullptr;
  }
};

__attribute__((naked, noinline)) void switch_fiber(Fiber* from, Fiber* to) {
  asm("push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
      "mov %rsp, (%rdi); mov (%rsi), %rsp\n"
      "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");
}

#else

#include <ucontext.h>

struct Fiber {
  ucontext_t context;

  void prepare(char* stack, size_t bytes, void (*entry)()) {
    getcontext(&context);
    context.uc_stack.ss_sp = stack;
    context.uc_stack.ss_size = bytes;
    makecontext(&context, entry, 0);
    // The sanitizer wipes the red zones of any stack that it knows of on each switch.
    context.uc_stack = {};
  }
};

void switch_fiber(Fiber* from, Fiber* to) { swapcontext(&from->context, &to->context); }

#endif
