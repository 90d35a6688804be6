/* Crashes in a function whose debug information has a million inlined calls. They are nested, or with
 * -DSLOW they each have a million attributes, which take no room in the file. */
__asm__(".text; .globl main; .type main, @function\n"
	"main: ud2; .size main, 2\n"
	".section .debug_abbrev\n"
	/* A unit and a function, each with children and addresses, and then the inlined call. */
	".byte 1, 0x11, 1, 0x11, 1, 0x12, 0x0b, 0, 0\n"
	".byte 2, 0x2e, 1, 0x11, 1, 0x12, 0x0b, 0, 0\n"
#ifdef SLOW
	".byte 3, 0x1d, 0; .fill 1000000, 2, 0x193f; .byte 0, 0, 0\n"
#else
	".byte 3, 0x1d, 1, 0, 0, 0\n"
#endif
	".section .debug_info\n"
	".long 2f - 1f; 1: .short 4; .long 0; .byte 8\n"
	".byte 1; .quad main; .byte 2\n"
	".byte 2; .quad main; .byte 2\n"
	".fill 1000000, 1, 3; .fill 1000002, 1, 0; 2:\n"
	".text");
