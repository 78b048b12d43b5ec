/* Works round a fault in the wheels of torch 2.16 for free-threaded Python 3.14; see docs/limits.md.
 *
 * They read a field about 3.5 kB beyond the end of a thread's state. This makes each allocation of about that
 * size so much larger that they read a zero, which is a valid value. It needs glibc.
 *
 *     cc -shared -fPIC -o pad.so scripts/pad_thread_states.c
 *     LD_PRELOAD=$PWD/pad.so python program.py
 */
#include <stddef.h>

void *__libc_calloc(size_t count, size_t size);

void *calloc(size_t count, size_t size) {
    int may_be_thread_state = count == 1 && size > 15000 && size < 20000;
    return __libc_calloc(count, may_be_thread_state ? 20000 : size);
}
