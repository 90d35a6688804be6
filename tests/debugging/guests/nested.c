/* Crashes in a function whose debug information nests a million inlined calls. */
__asm__(".text; .globl main; .type main, @function\n"
	"main: ud2; .size main, 2\n"
	".section .debug_abbrev\n"
	/* A unit, a function and an inlined call, each with children. The first two have addresses. */
	".byte 1, 0x11, 1, 0x11, 1, 0x12, 0x0b, 0, 0\n"
	".byte 2, 0x2e, 1, 0x11, 1, 0x12, 0x0b, 0, 0\n"
	".byte 3, 0x1d, 1, 0, 0, 0\n"
	".section .debug_info\n"
	".long 2f - 1f; 1: .short 4; .long 0; .byte 8\n"
	".byte 1; .quad main; .byte 2\n"
	".byte 2; .quad main; .byte 2\n"
	".fill 1000000, 1, 3; .fill 1000002, 1, 0; 2:\n"
	".text");
