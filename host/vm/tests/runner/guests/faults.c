static char *fixed_page(int rights, int flags, int fd)
{
	return mmap((void *)0x60000000, PAGE, rights, flags | MAP_FIXED, fd, 0);
}

static void poke(volatile char *volatile address)
{
	*address = 1;
}

static int recurse(volatile int depth)
{
	volatile char frame[512] = { depth };
	return depth < 0 ? 0 : recurse(depth + 1) + frame[0];
}

static void *overflow(void *unused)
{
	return (char *)unused + recurse(0);
}

CASE(null_pointer) { poke((char *)16); }
CASE(unmapped_address) { poke((char *)0x50000008); }
CASE(far_address) { poke((char *)0x123400000000); }
CASE(read_only_memory) { poke(fixed_page(PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1) + 5); }
CASE(past_end_of_file) { poke(fixed_page(RW, MAP_SHARED, file_of(0))); }
CASE(invalid_instruction) { __asm__ volatile("ud2"); }
CASE(division_by_zero) { __asm__ volatile("xor %%ecx, %%ecx; div %%ecx" ::: "rax", "rcx", "rdx"); }
CASE(privileged_instruction) { __asm__ volatile("hlt"); }
CASE(unserved_port) { __asm__ volatile("outl %%eax, %%dx" :: "d"(0x777)); }
CASE(stack_overflow) { recurse(0); }
CASE(thread_stack_overflow) { join(start(overflow, NULL)); }

static void *volatile fault_address;

static void open_page(int signal, siginfo_t *info, void *context)
{
	(void)signal, (void)context;
	fault_address = info->si_addr;
	CHECK(!mprotect((void *)((uintptr_t)info->si_addr & -PAGE), PAGE, RW));
}

CASE(a_handler_repairs_faults)
{
	handle(SIGSEGV, open_page, 0);
	char *pages = map(4 * PAGE, 0);
	memset(pages, 0, 4 * PAGE);
	CHECK(!mprotect(pages, 4 * PAGE, PROT_READ));
	for (char *byte = pages + 7; byte < pages + 4 * PAGE; byte += PAGE) {
		poke(byte);
		CHECK(fault_address == byte && *byte == 1);
	}
}

enum { GUARDED_PAGES = 4 };
static volatile char *guarded;
static volatile int collected;

static void record_write(int signal, siginfo_t *info, void *context)
{
	CHECK(signal == SIGSEGV && (uintptr_t)info->si_addr - (uintptr_t)guarded < GUARDED_PAGES * PAGE);
	open_page(signal, info, context);
}

static void *mutate(void *unused)
{
	for (unsigned page = 0; !collected; page++)
		guarded[page % GUARDED_PAGES * PAGE]++;
	return unused;
}

/* A garbage collector's write barrier: faults race with the changes that cause and cure them. */
CASE(faults_are_exact_while_another_thread_protects)
{
	guarded = map(GUARDED_PAGES * PAGE, 0);
	handle(SIGSEGV, record_write, 0);
	handle(SIGBUS, record_write, 0);
	pthread_t threads[] = { start(mutate, NULL), start(mutate, NULL), start(mutate, NULL) };
	for (int round = 0; round < 1000 || !fault_address; round++, usleep(100))
		CHECK(!mprotect((char *)guarded, GUARDED_PAGES * PAGE, PROT_READ));
	collected = 1;
	for (int index = 0; index < 3; index++)
		join(threads[index]);
}

static sigjmp_buf escape;
static char alternate[1 << 16];

static void leave(int signal, siginfo_t *info, void *context)
{
	(void)signal, (void)info;
	CHECK((char *)context > alternate && (char *)context < alternate + sizeof alternate);
	siglongjmp(escape, 1);
}

CASE(an_alternate_stack_survives_overflow)
{
	CHECK(!sigaltstack(&(stack_t){ .ss_sp = alternate, .ss_size = sizeof alternate }, NULL));
	handle(SIGSEGV, leave, SA_ONSTACK);
	if (!sigsetjmp(escape, 1))
		CHECK(recurse(0) && !"returned");
}
