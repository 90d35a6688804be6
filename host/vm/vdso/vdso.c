/* Clocks without exits: extrapolates from the TSC with the calibrations that src/clock.rs publishes. */

typedef unsigned long u64;

enum { REALTIME, MONOTONIC, MONOTONIC_RAW = 4, REALTIME_COARSE, MONOTONIC_COARSE, BOOTTIME };
enum { SYS_GETTIMEOFDAY = 96, SYS_CLOCK_GETTIME = 228, SYS_REFRESH_CLOCKS = 0x10000 };

/* Mirrors `Page` in src/clock.rs. */
struct page {
	u64 sequence;
	u64 no_tsc;
	u64 lifetime;
	struct calibration { u64 tsc, nanoseconds, rate, floor; } calibrations[4];
};

#define OFFSET(type, field) __builtin_offsetof(struct type, field)
_Static_assert(sizeof(struct page) == 152 && OFFSET(page, calibrations) == 24, "see src/clock.rs");
_Static_assert(OFFSET(page, lifetime) == 16 && OFFSET(calibration, rate) == 16, "see src/clock.rs");

/* `CLOCK_PAGE` in src/memory/layout.rs. */
#define PAGE ((const volatile struct page *)0x11000)

struct time { long seconds, fraction; };

static long call(long number, long first, void *second)
{
	__asm__ volatile("syscall" : "+a"(number) : "D"(first), "S"(second) : "rcx", "r11", "memory");
	return number;
}

static u64 read_tsc(void)
{
	unsigned low, high;
	/* Without the fence the counter could be read before a load that saw a later time. */
	__asm__ volatile("lfence; rdtsc" : "=a"(low), "=d"(high) : : "memory");
	return (u64)high << 32 | low;
}

static int index_of(int clock)
{
	switch (clock) {
	case REALTIME: case REALTIME_COARSE: return 0;
	case MONOTONIC: case MONOTONIC_COARSE: return 1;
	case MONOTONIC_RAW: return 2;
	case BOOTTIME: return 3;
	default: return -1;
	}
}

static long read_clock(int clock, struct time *time)
{
	int index = index_of(clock);

	while (index >= 0 && !PAGE->no_tsc) {
		const volatile struct calibration *calibration = &PAGE->calibrations[index];
		u64 sequence = PAGE->sequence;
		u64 elapsed = read_tsc() - calibration->tsc;
		u64 now = calibration->nanoseconds + (u64)((unsigned __int128)elapsed * calibration->rate >> 32);
		u64 floor = calibration->floor;

		if (sequence & 1 || elapsed >= PAGE->lifetime) {
			call(SYS_REFRESH_CLOCKS, sequence, 0);
		} else if (sequence == PAGE->sequence) {
			now = now < floor ? floor : now;
			time->seconds = now / 1000000000;
			time->fraction = now % 1000000000;
			return 0;
		}
	}
	return call(SYS_CLOCK_GETTIME, clock, time);
}

int __vdso_clock_gettime(int clock, struct time *time)
{
	return read_clock(clock, time);
}

int __vdso_gettimeofday(struct time *time, void *zone)
{
	if (time) {
		read_clock(REALTIME, time);
		time->fraction /= 1000;
	}
	return zone ? call(SYS_GETTIMEOFDAY, 0, zone) : 0;
}

long __vdso_time(long *seconds)
{
	struct time time = { 0, 0 };

	read_clock(REALTIME, &time);
	if (seconds)
		*seconds = time.seconds;
	return time.seconds;
}
