//! Walking a thread's stack, by call frame information or, where there is none, by frame pointers.

use addr2line::gimli::{
    BaseAddresses, CfaRule, DebugFrame, EhFrame, EhFrameHdr, EndianSlice, EvaluationResult,
    FrameDescriptionEntry, LittleEndian, Register, RegisterRule, UnwindContext, UnwindExpression,
    UnwindSection, Value,
};
use verbring_vm::debug::{Inspector, ThreadState};

use crate::libraries::read;
use crate::modules::{Location, Modules};

const MAX_FRAMES: usize = 256;
/// The most operations to evaluate in one DWARF expression, which could otherwise loop for ever.
const MAX_OPERATIONS: u32 = 256;

// DWARF's numbers for the registers.
const RBP: usize = 6;
const RSP: usize = 7;
const RIP: usize = 16;

/// In DWARF's order. A register that a callee has not preserved is `None`.
type Registers = [Option<u64>; 17];
type Bytes<'a> = EndianSlice<'a, LittleEndian>;

#[derive(Clone)]
pub struct Frame {
    /// An address within the instruction that is running: in a caller, the last byte of its call.
    pub address: u64,
    /// Absent outside every module.
    pub location: Option<Location>,
}

/// Why a walk has stopped.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum End {
    Outermost,
    /// The last frame leads to no caller.
    Lost,
    /// The stack has too many frames to show, or unwinding it took too long.
    Cut,
}

enum Caller {
    /// There is none, as for `_start`.
    Nobody,
    /// An ordinary caller. Its rip is the return address, just after the call.
    Calling(Registers),
    /// Code that a signal interrupted. Its rip is the instruction that it will resume at.
    Interrupted(Registers),
}

/// Calls `found` with each of the thread's frames, innermost first.
pub fn walk(modules: &mut Modules, thread: &ThreadState, mut found: impl FnMut(Frame)) -> End {
    let r = &thread.regs;
    #[rustfmt::skip]
    let mut registers = [
        r.rax, r.rdx, r.rcx, r.rbx, r.rsi, r.rdi, r.rbp, r.rsp,
        r.r8, r.r9, r.r10, r.r11, r.r12, r.r13, r.r14, r.r15, r.rip,
    ].map(Some);
    let mut address = r.rip;
    for _ in 0..MAX_FRAMES {
        let frame = Frame { address, location: modules.locate(address) };
        found(frame.clone());
        let (next, is_return_address) = match find_caller(&modules.guest, &frame, &registers) {
            Some(Caller::Nobody) => return End::Outermost,
            Some(Caller::Calling(next)) if next[RSP] > registers[RSP] => (next, true),
            // A signal handler may run on an alternate stack, so here the stack pointer need not
            // grow from one frame to the next.
            Some(Caller::Interrupted(next)) => (next, false),
            Some(Caller::Calling(_)) | None => return End::Lost,
        };
        let Some(rip) = next[RIP] else { return End::Lost };
        // A call that never returns can be its function's last instruction, so the return address
        // itself may belong to the next function.
        address = if is_return_address { rip.wrapping_sub(1) } else { rip };
        if is_return_address && !is_code(&modules.guest, address) {
            return End::Lost;
        }
        registers = next;
    }
    End::Cut
}

fn is_code(guest: &Inspector, address: u64) -> bool {
    guest.region_at(address).is_some_and(|region| region.rights & libc::PROT_EXEC != 0)
}

fn find_caller(guest: &Inspector, frame: &Frame, registers: &Registers) -> Option<Caller> {
    let mut caller = *registers;
    if !is_code(guest, frame.address) {
        // The program has called a bad pointer, so the return address is still on top of the stack.
        caller[RIP] = read(guest, registers[RSP]?);
        caller[RSP] = registers[RSP]?.checked_add(8);
        return Some(Caller::Calling(caller));
    }
    let callee = Callee { guest, registers };
    if let Some(found) = frame.location.as_ref().and_then(|location| callee.unwind(location)) {
        return Some(found);
    }
    let [rbp, rip] = read(guest, registers[RBP]?)?;
    caller[RBP] = Some(rbp);
    caller[RIP] = Some(rip);
    caller[RSP] = registers[RBP]?.checked_add(16);
    Some(Caller::Calling(caller))
}

/// A frame whose caller is to be found from call frame information.
struct Callee<'a> {
    guest: &'a Inspector,
    registers: &'a Registers,
}

impl Callee<'_> {
    fn unwind(&self, location: &Location) -> Option<Caller> {
        let Location { module, address } = location;
        let bases = BaseAddresses::default()
            .set_eh_frame(module.eh_frame.address)
            .set_eh_frame_hdr(module.eh_frame_hdr.address);
        let eh_frame = EhFrame::new(&module.eh_frame.content, LittleEndian);
        let header = EhFrameHdr::new(&module.eh_frame_hdr.content, LittleEndian).parse(&bases, 8);
        let entry = match header.as_ref().ok().and_then(|header| header.table()) {
            Some(index) => {
                index.fde_for_address(&eh_frame, &bases, *address, EhFrame::cie_from_offset)
            }
            None => eh_frame.fde_for_address(&bases, *address, EhFrame::cie_from_offset),
        };
        if let Ok(entry) = entry {
            return self.apply(&eh_frame, &bases, &entry, *address);
        }
        let debug_frame = DebugFrame::new(&module.debug_frame.content, LittleEndian);
        let entry = debug_frame.fde_for_address(&bases, *address, DebugFrame::cie_from_offset);
        self.apply(&debug_frame, &bases, &entry.ok()?, *address)
    }

    /// Applies the rules that `entry` has for `address`.
    fn apply<'a>(
        &self,
        section: &impl UnwindSection<Bytes<'a>>,
        bases: &BaseAddresses,
        entry: &FrameDescriptionEntry<Bytes<'a>>,
        address: u64,
    ) -> Option<Caller> {
        let mut context = UnwindContext::new();
        let row = entry.unwind_info_for_address(section, bases, &mut context, address).ok()?;
        let evaluate = |expression, first| self.evaluate(section, entry, expression, first);
        // The canonical frame address: the stack pointer as it was before the call.
        let cfa = match *row.cfa() {
            CfaRule::RegisterAndOffset { register, offset } => {
                self.register(register)?.wrapping_add_signed(offset)
            }
            CfaRule::Expression(expression) => evaluate(expression, None)?,
        };
        if let None | Some(RegisterRule::Undefined) = row.register(Register(RIP as u16)) {
            return Some(Caller::Nobody);
        }
        let mut caller = *self.registers;
        caller[RSP] = Some(cfa);
        for (register, rule) in row.registers() {
            let Some(slot) = caller.get_mut(usize::from(register.0)) else { continue };
            *slot = match *rule {
                RegisterRule::SameValue => self.register(*register),
                RegisterRule::Register(other) => self.register(other),
                RegisterRule::Offset(offset) => read(self.guest, cfa.wrapping_add_signed(offset)),
                RegisterRule::ValOffset(offset) => Some(cfa.wrapping_add_signed(offset)),
                RegisterRule::Expression(expression) => {
                    evaluate(expression, Some(cfa)).and_then(|address| read(self.guest, address))
                }
                RegisterRule::ValExpression(expression) => evaluate(expression, Some(cfa)),
                _ => None,
            };
        }
        if entry.is_signal_trampoline() {
            return Some(Caller::Interrupted(caller));
        }
        Some(Caller::Calling(caller))
    }

    fn register(&self, register: Register) -> Option<u64> {
        *self.registers.get(usize::from(register.0))?
    }

    /// Evaluates a DWARF expression. If `first` is given, it is pushed on the expression's stack
    /// beforehand.
    fn evaluate<'a>(
        &self,
        section: &impl UnwindSection<Bytes<'a>>,
        entry: &FrameDescriptionEntry<Bytes<'a>>,
        expression: UnwindExpression<usize>,
        first: Option<u64>,
    ) -> Option<u64> {
        let mut evaluation = expression.get(section).ok()?.evaluation(entry.cie().encoding());
        evaluation.set_max_iterations(MAX_OPERATIONS);
        if let Some(value) = first {
            evaluation.set_initial_value(value);
        }
        let mut progress = evaluation.evaluate();
        loop {
            progress = match progress.ok()? {
                EvaluationResult::Complete => return evaluation.value_result()?.to_u64(!0).ok(),
                EvaluationResult::RequiresRegister { register, .. } => {
                    evaluation.resume_with_register(Value::Generic(self.register(register)?))
                }
                EvaluationResult::RequiresMemory { address, size: 8, .. } => {
                    evaluation.resume_with_memory(Value::Generic(read(self.guest, address)?))
                }
                _ => return None,
            };
        }
    }
}
