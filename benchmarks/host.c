// What `run_time.py` needs of an x86-64 Linux host: its peak rates, and a way to look older.
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <cpuid.h>
#include <signal.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

enum { AVX2, AVX_VNNI, AVX512, AVX512_VNNI }; // As `LEVELS` has them.

static int level;
static struct sigaction before;

static long trap_cpuid(int traps) { return syscall(SYS_arch_prctl, ARCH_SET_CPUID, !traps); }

// XNNPACK picks its kernels once, by CPUID. Linux can make that trap, and this then answers.
static void answer(int signal, siginfo_t *info, void *context) {
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    if (*(unsigned short *)registers[REG_RIP] != 0xA20F) return (void)sigaction(signal, &before, 0);
    unsigned leaf = registers[REG_RAX], subleaf = registers[REG_RCX], a, b, c, d;
    trap_cpuid(0);
    __cpuid_count(leaf, subleaf, a, b, c, d);
    trap_cpuid(1);
    if (leaf == 7 && subleaf == 1) a &= level == AVX_VNNI ? bit_AVXVNNI : 0, d = 0;
    if (leaf == 7 && subleaf == 0) {
        d &= ~(bit_AMX_BF16 | bit_AMX_TILE | bit_AMX_INT8 | bit_AVX512FP16);
        if (level < AVX512_VNNI) c &= ~(bit_AVX512VNNI | bit_AVX512VBMI | bit_GFNI);
        if (level < AVX512) b &= ~(bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL);
    }
    registers[REG_RAX] = a, registers[REG_RBX] = b, registers[REG_RCX] = c, registers[REG_RDX] = d;
    registers[REG_RIP] += 2;
}

// Returns 0, or -1 if this processor cannot trap CPUID.
int hide_above(int wanted) {
    level = wanted;
    sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = answer, .sa_flags = SA_SIGINFO}, &before);
    return trap_cpuid(1);
}

void stop_hiding(void) {
    trap_cpuid(0);
    sigaction(SIGSEGV, &before, 0);
}

// Each of these does nothing but independent products, and returns how many.
#define ROUNDS 20000L
#define PEAK(name, products, instructions)                                    \
    long name(void) {                                                         \
        __asm__ volatile("vzeroall");                                         \
        for (long round = 0; round < ROUNDS; round++)                         \
            __asm__ volatile(".irp n,0,1,2,3,4,5,6,7,8,9,10,11\n" instructions "\n.endr"); \
        __asm__ volatile("vzeroupper");                                       \
        return ROUNDS * 12 * products;                                        \
    }

PEAK(floats_avx2, 8, "vfmadd231ps %ymm14, %ymm15, %ymm\\n")
PEAK(floats_avx512, 16, "vfmadd231ps %zmm14, %zmm15, %zmm\\n")
PEAK(bytes_avx2, 16, "vpmaddwd %ymm14, %ymm15, %ymm13; vpaddd %ymm13, %ymm\\n, %ymm\\n")
PEAK(bytes_avxvnni, 32, "{vex} vpdpbusd %ymm14, %ymm15, %ymm\\n")
PEAK(bytes_avx512, 32, "vpmaddwd %zmm14, %zmm15, %zmm13; vpaddd %zmm13, %zmm\\n, %zmm\\n")
PEAK(bytes_avx512vnni, 64, "vpdpbusd %zmm14, %zmm15, %zmm\\n")

#define AMX_PEAK(name, products, instruction)                                              \
    long name(void) {                                                                      \
        static const struct {                                                              \
            char palette[16];                                                              \
            short row_bytes[16];                                                           \
            char rows[16];                                                                 \
        } shapes = {{1}, {[0 ... 7] = 64}, {[0 ... 7] = 16}};                              \
        __asm__ volatile("ldtilecfg %0" : : "m"(shapes));                                  \
        for (long round = 0; round < ROUNDS / 4; round++)                                  \
            __asm__ volatile(".irp n,0,1,2,3\n" instruction " %tmm6, %tmm4, %tmm\\n\n.endr"); \
        __asm__ volatile("tilerelease");                                                   \
        return ROUNDS * 16 * 16 * products;                                                \
    }

AMX_PEAK(bytes_amx, 64, "tdpbusd")
AMX_PEAK(floats_amx, 32 / 4, "tdpbf16ps") // A product of halves takes four of bfloat16.
