//! The registers that gdb is told of, and their order in its packets.

use std::fmt::Write;
use std::sync::LazyLock;

use gdbstub::arch::{Arch, Registers};
use verbring_vm::debug::ThreadState;

use crate::core_file::notes::{CODE_SEGMENT, NO_SYSTEM_CALL, STACK_SEGMENT};
use crate::xsave::{self, MASKS, YMM_HIGH_HALVES, ZMM_16_TO_31, ZMM_HIGH_HALVES};

/// The types that gdb does not have built in. Each feature must define those that it uses.
const TYPES: &str = r#"
<flags id="flags" size="4">
<field name="CF" start="0" end="0"/><field name="PF" start="2" end="2"/>
<field name="AF" start="4" end="4"/><field name="ZF" start="6" end="6"/>
<field name="SF" start="7" end="7"/><field name="IF" start="9" end="9"/>
<field name="DF" start="10" end="10"/><field name="OF" start="11" end="11"/>
</flags>
<vector id="v4f" type="ieee_single" count="4"/><vector id="v2d" type="ieee_double" count="2"/>
<vector id="v16i8" type="int8" count="16"/><vector id="v8i16" type="int16" count="8"/>
<vector id="v4i32" type="int32" count="4"/><vector id="v2i64" type="int64" count="2"/>
<vector id="v2u128" type="uint128" count="2"/>
<union id="vec128">
<field name="v4_float" type="v4f"/><field name="v2_double" type="v2d"/>
<field name="v16_int8" type="v16i8"/><field name="v8_int16" type="v8i16"/>
<field name="v4_int32" type="v4i32"/><field name="v2_int64" type="v2i64"/>
<field name="uint128" type="uint128"/>
</union>"#;

/// The offset of the abridged x87 tag byte in the `xsave` area. It has one bit for each x87
/// register, which is set if the register is in use.
const X87_TAGS: usize = 4;

/// Where a register's value is kept.
#[derive(Clone, Copy)]
enum Place {
    Word(fn(&mut ThreadState) -> &mut u64),
    /// `len` bytes at `offset` in Intel's `xsave` layout.
    Xsave {
        offset: usize,
        len: usize,
    },
    /// The tag word, which has two bits for each x87 register.
    Tags,
    /// A constant. gdb's writes to it are ignored.
    Fixed(u64),
}

struct Register {
    feature: &'static str,
    name: String,
    kind: &'static str,
    /// Its size in a register packet, in bytes.
    len: usize,
    place: Place,
}

/// Adds registers to the list under one *feature*, which is gdb's name for a group of registers in
/// a target description.
struct Feature<'a>(&'static str, &'a mut Vec<Register>);

impl Feature<'_> {
    fn add(&mut self, name: &str, kind: &'static str, len: usize, place: Place) {
        self.1.push(Register { feature: self.0, name: name.into(), kind, len, place });
    }

    fn add_xsave(&mut self, name: &str, kind: &'static str, len: usize, offset: usize) {
        self.add(name, kind, len, Place::Xsave { offset, len });
    }
}

static REGISTERS: LazyLock<Vec<Register>> = LazyLock::new(|| {
    let mut all = Vec::new();
    add_core(Feature("core", &mut all));
    let mut sse = Feature("sse", &mut all);
    for index in 0..16 {
        sse.add_xsave(&format!("xmm{index}"), "vec128", 16, 160 + 16 * index);
    }
    sse.add_xsave("mxcsr", "int", 4, 24);
    // Without this feature gdb looks for no shared libraries.
    Feature("linux", &mut all).add("orig_rax", "int", 8, Place::Fixed(NO_SYSTEM_CALL));
    let mut segments = Feature("segments", &mut all);
    segments.add("fs_base", "int", 8, Place::Word(|thread| &mut thread.fs_base));
    segments.add("gs_base", "int", 8, Place::Word(|thread| &mut thread.gs_base));
    if YMM_HIGH_HALVES.is_supported() {
        let mut avx = Feature("avx", &mut all);
        for index in 0..16 {
            let offset = YMM_HIGH_HALVES.offset + 16 * index;
            avx.add_xsave(&format!("ymm{index}h"), "uint128", 16, offset);
        }
    }
    if ZMM_16_TO_31.is_supported() {
        add_avx512(Feature("avx512", &mut all));
    }
    all
});

fn add_core(mut core: Feature) {
    macro_rules! general {
        ($kind:literal: $($name:ident)*) => {$(
            core.add(stringify!($name), $kind, 8, Place::Word(|thread| &mut thread.regs.$name));
        )*};
    }
    general!("int64": rax rbx rcx rdx rsi rdi);
    general!("data_ptr": rbp rsp);
    general!("int64": r8 r9 r10 r11 r12 r13 r14 r15);
    general!("code_ptr": rip);
    core.add("eflags", "flags", 4, Place::Word(|thread| &mut thread.regs.rflags));
    core.add("cs", "int32", 4, Place::Fixed(CODE_SEGMENT));
    core.add("ss", "int32", 4, Place::Fixed(STACK_SEGMENT));
    for name in ["ds", "es", "fs", "gs"] {
        core.add(name, "int32", 4, Place::Fixed(0));
    }
    for index in 0..8 {
        core.add_xsave(&format!("st{index}"), "i387_ext", 10, 32 + 16 * index);
    }
    core.add("fctrl", "int", 4, Place::Xsave { offset: 0, len: 2 });
    core.add("fstat", "int", 4, Place::Xsave { offset: 2, len: 2 });
    core.add("ftag", "int", 4, Place::Tags);
    for (name, offset) in [("fiseg", 12), ("fioff", 8), ("foseg", 20), ("fooff", 16)] {
        core.add_xsave(name, "int", 4, offset);
    }
    core.add("fop", "int", 4, Place::Xsave { offset: 6, len: 2 });
}

fn add_avx512(mut avx512: Feature) {
    let whole = |index: usize| ZMM_16_TO_31.offset + 64 * (index - 16);
    for index in 16..32 {
        avx512.add_xsave(&format!("xmm{index}"), "vec128", 16, whole(index));
    }
    for index in 16..32 {
        avx512.add_xsave(&format!("ymm{index}h"), "uint128", 16, whole(index) + 16);
    }
    for index in 0..8 {
        avx512.add_xsave(&format!("k{index}"), "uint64", 8, MASKS.offset + 8 * index);
    }
    for index in 0..32 {
        let offset =
            if index < 16 { ZMM_HIGH_HALVES.offset + 32 * index } else { whole(index) + 32 };
        avx512.add_xsave(&format!("zmm{index}h"), "v2u128", 32, offset);
    }
}

static DESCRIPTION: LazyLock<String> = LazyLock::new(|| {
    let mut xml = String::from(
        "<target version=\"1.0\"><architecture>i386:x86-64</architecture><osabi>GNU/Linux</osabi>",
    );
    for feature in REGISTERS.chunk_by(|one, next| one.feature == next.feature) {
        let _ = write!(xml, "<feature name=\"org.gnu.gdb.i386.{}\">{TYPES}", feature[0].feature);
        for Register { name, kind, len, .. } in feature {
            let _ = write!(xml, "<reg name=\"{name}\" bitsize=\"{}\" type=\"{kind}\"/>", 8 * len);
        }
        xml += "</feature>";
    }
    xml + "</target>"
});

/// x86-64 Linux, with the vector registers that this processor has.
pub enum Linux64 {}

impl Arch for Linux64 {
    type Usize = u64;
    type Registers = RegisterPacket;
    type BreakpointKind = usize;
    type RegId = ();

    fn target_description_xml() -> Option<&'static str> {
        Some(&DESCRIPTION)
    }
}

/// The values of all registers, one after the other.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RegisterPacket {
    rip: u64,
    bytes: Vec<u8>,
}

impl RegisterPacket {
    pub fn read(thread: &mut ThreadState) -> Self {
        let vectors = xsave::to_intel_layout(&thread.xsave);
        let mut bytes = Vec::new();
        for register in REGISTERS.iter() {
            let end = bytes.len() + register.len;
            match register.place {
                Place::Word(word) => bytes.extend(word(thread).to_le_bytes()),
                Place::Xsave { offset, len } => bytes.extend(&vectors[offset..][..len]),
                Place::Tags => bytes.extend(widen_tags(vectors[X87_TAGS]).to_le_bytes()),
                Place::Fixed(value) => bytes.extend(value.to_le_bytes()),
            }
            bytes.resize(end, 0);
        }
        Self { rip: thread.regs.rip, bytes }
    }

    pub fn write(&self, thread: &mut ThreadState) {
        let mut vectors = xsave::to_intel_layout(&thread.xsave);
        let mut rest = &self.bytes[..];
        for register in REGISTERS.iter() {
            let Some(value) = rest.split_off(..register.len) else { return };
            let number = || value.iter().rfold(0, |high, byte| high << 8 | u64::from(*byte));
            match register.place {
                Place::Word(word) => *word(thread) = number(),
                Place::Xsave { offset, len } => {
                    vectors[offset..][..len].copy_from_slice(&value[..len])
                }
                Place::Tags => vectors[X87_TAGS] = narrow_tags(number() as u16),
                Place::Fixed(_) => {}
            }
        }
        xsave::update_own_layout(&mut thread.xsave, &vectors);
    }
}

/// Expands the abridged tag byte to the full tag word that gdb expects. That has two bits for each
/// register: 3 means empty, and 0 means a valid number.
fn widen_tags(in_use: u8) -> u16 {
    (0..8).filter(|index| in_use & 1 << index == 0).map(|index| 3 << (2 * index)).sum()
}

fn narrow_tags(tags: u16) -> u8 {
    (0..8).filter(|index| tags >> (2 * index) & 3 != 3).map(|index| 1 << index).sum()
}

impl Registers for RegisterPacket {
    type ProgramCounter = u64;

    fn pc(&self) -> u64 {
        self.rip
    }

    fn gdb_serialize(&self, mut write_byte: impl FnMut(Option<u8>)) {
        for byte in &self.bytes {
            write_byte(Some(*byte));
        }
    }

    fn gdb_deserialize(&mut self, bytes: &[u8]) -> Result<(), ()> {
        self.bytes = bytes.to_vec();
        let expected: usize = REGISTERS.iter().map(|register| register.len).sum();
        if bytes.len() == expected { Ok(()) } else { Err(()) }
    }
}
