//! The layout of a core file, and the ELF headers that describe it.

use std::ops::Range;

use object::elf::{self, FileHeader64, Ident, ProgramHeader64, SectionHeader64};
use object::{LittleEndian as LE, U16, U32, U64, bytes_of};
use rangemap::RangeSet;
use verbring_vm::debug::Region;

use super::pages::PAGE;

const FILE_HEADER_LEN: usize = size_of::<FileHeader64<LE>>();
const SECTION_HEADER_LEN: usize = size_of::<SectionHeader64<LE>>();
const PROGRAM_HEADER_LEN: usize = size_of::<ProgramHeader64<LE>>();

/// A range of guest memory that becomes one `PT_LOAD` segment. The core file holds its first
/// `stored_len` bytes and leaves out the rest.
pub struct Segment {
    pub addresses: Range<u64>,
    pub stored_len: u64,
    /// The `PROT_` flags.
    pub rights: i32,
}

/// Cuts a region into segments, so that only the `stored` pages take room in the file. Each run of
/// stored pages starts a new segment, because a segment can leave out only its end.
pub fn segments_of(region: &Region, stored: &RangeSet<u64>) -> Vec<Segment> {
    let mut segments = Vec::new();
    let mut end = region.addresses.end;
    let rights = region.rights;
    for run in stored.iter().rev() {
        segments.push(Segment {
            addresses: run.start..end,
            stored_len: run.end - run.start,
            rights,
        });
        end = run.start;
    }
    if end > region.addresses.start {
        segments.push(Segment { addresses: region.addresses.start..end, stored_len: 0, rights });
    }
    segments.reverse();
    segments
}

/// The start of the file: all headers and the notes, padded to a page boundary. The caller must
/// append the stored bytes of the segments, in the order of `segments`.
pub fn head(segments: &[Segment], notes: &[u8]) -> Vec<u8> {
    let count = 1 + segments.len();
    let notes_offset = FILE_HEADER_LEN + SECTION_HEADER_LEN + count * PROGRAM_HEADER_LEN;
    let head_len = (notes_offset + notes.len()).next_multiple_of(PAGE as usize);
    let mut head = file_header(count);
    let note_segment = Segment { addresses: 0..0, stored_len: notes.len() as u64, rights: 0 };
    head.extend(bytes_of(&program_header(elf::PT_NOTE, notes_offset as u64, &note_segment)));
    let mut offset = head_len as u64;
    for segment in segments {
        head.extend(bytes_of(&program_header(elf::PT_LOAD, offset, segment)));
        offset += segment.stored_len;
    }
    head.extend(notes);
    head.resize(head_len, 0);
    head
}

/// The ELF header, followed by one section header. If the number of segments does not fit in the
/// 16 bits of `e_phnum`, readers take it from that section header's `sh_info`.
fn file_header(segments: usize) -> Vec<u8> {
    let short_count = u16::try_from(segments).unwrap_or(elf::PN_XNUM);
    let is_extended = short_count == elf::PN_XNUM;
    let header = FileHeader64 {
        e_ident: Ident {
            magic: elf::ELFMAG,
            class: elf::ELFCLASS64,
            data: elf::ELFDATA2LSB,
            version: elf::EV_CURRENT,
            os_abi: elf::ELFOSABI_NONE,
            abi_version: 0,
            padding: [0; 7],
        },
        e_type: U16::new(LE, elf::ET_CORE),
        e_machine: U16::new(LE, elf::EM_X86_64),
        e_version: U32::new(LE, elf::EV_CURRENT.into()),
        e_entry: U64::new(LE, 0),
        e_phoff: U64::new(LE, (FILE_HEADER_LEN + SECTION_HEADER_LEN) as u64),
        e_shoff: U64::new(LE, if is_extended { FILE_HEADER_LEN as u64 } else { 0 }),
        e_flags: U32::new(LE, 0),
        e_ehsize: U16::new(LE, FILE_HEADER_LEN as u16),
        e_phentsize: U16::new(LE, PROGRAM_HEADER_LEN as u16),
        e_phnum: U16::new(LE, short_count),
        e_shentsize: U16::new(LE, SECTION_HEADER_LEN as u16),
        e_shnum: U16::new(LE, is_extended.into()),
        e_shstrndx: U16::new(LE, elf::SHN_UNDEF),
    };
    let mut section = [0; SECTION_HEADER_LEN];
    let count_field = std::mem::offset_of!(SectionHeader64<LE>, sh_info);
    section[count_field..][..4].copy_from_slice(&(segments as u32).to_le_bytes());
    [bytes_of(&header), &section].concat()
}

fn program_header(kind: u32, offset: u64, segment: &Segment) -> ProgramHeader64<LE> {
    let flag = |right, flag| if segment.rights & right != 0 { flag } else { 0 };
    let flags = flag(libc::PROT_READ, elf::PF_R)
        | flag(libc::PROT_WRITE, elf::PF_W)
        | flag(libc::PROT_EXEC, elf::PF_X);
    ProgramHeader64 {
        p_type: U32::new(LE, kind),
        p_flags: U32::new(LE, flags),
        p_offset: U64::new(LE, offset),
        p_vaddr: U64::new(LE, segment.addresses.start),
        p_paddr: U64::new(LE, 0),
        p_filesz: U64::new(LE, segment.stored_len),
        p_memsz: U64::new(LE, segment.addresses.end - segment.addresses.start),
        p_align: U64::new(LE, if kind == elf::PT_NOTE { 4 } else { PAGE }),
    }
}

#[cfg(test)]
mod tests {
    use object::read::elf::{FileHeader, ProgramHeader};

    use super::*;

    #[test]
    fn more_segments_than_the_header_can_count_are_all_found() {
        for count in [1, 0xfffd, 0xfffe, 70_000] {
            let segment = |page| {
                let addresses = page * PAGE..(page + 1) * PAGE;
                Segment { addresses, stored_len: PAGE, rights: libc::PROT_READ }
            };
            let head = head(&Vec::from_iter((0..count).map(segment)), b"note");
            let header = FileHeader64::<LE>::parse(&*head).unwrap();
            let table = header.program_headers(LE, &*head).unwrap();
            assert_eq!(table.len() as u64, 1 + count);
            assert_eq!(table[0].data(LE, &*head), Ok(&b"note"[..]));
            assert_eq!(table[count as usize].p_offset(LE), head.len() as u64 + (count - 1) * PAGE);
        }
    }
}
