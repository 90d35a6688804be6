#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| verbring_vm::fuzzing::elf(input));
