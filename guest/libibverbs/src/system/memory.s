# What compiled Rust expects of a C library, unless the kernel has better. In assembly, because the
# compiler would turn the same loops in Rust into calls to these very functions.
.weak memcpy, memmove, memset, memcmp, bcmp, strlen, _Unwind_Resume
memmove: cmp rdi, rsi; jbe 2f
    mov rax, rdi; mov rcx, rdx; lea rdi, [rdi + rdx - 1]; lea rsi, [rsi + rdx - 1]
    std; rep movsb; cld; ret
memcpy: 2: mov rax, rdi; mov rcx, rdx; rep movsb; ret
memset: mov r8, rdi; mov eax, esi; mov rcx, rdx; rep stosb; mov rax, r8; ret
memcmp: bcmp: mov rcx, rdx; xor eax, eax; repe cmpsb; seta al; sbb eax, 0; ret
strlen: xor eax, eax; mov rcx, -1; repne scasb; not rcx; lea rax, [rcx - 1]; ret
_Unwind_Resume: ud2
