//! The guest's `/proc/self/maps`.

use std::ops::Range;
use std::os::unix::ffi::OsStringExt;

use rustix::fs::{major, minor};
use rustix::mm::ProtFlags;

use super::Memory;
use super::layout::{GDT, USER_END, VDSO, overlap};
use super::space::{Area, Origin};

/// The column in which Linux starts a mapping's name.
const NAME_COLUMN: usize = 73;

impl Memory {
    pub fn listing(&self) -> Vec<u8> {
        let space = self.space.read();
        let vdso = Area::new(ProtFlags::READ | ProtFlags::EXEC, Origin::Anonymous);
        let mut text = line(&(VDSO..GDT), &vdso, "[vdso]");
        // The table merges neighbours that are alike, such as the program's zeroed data and the heap.
        // These cuts give the heap and the first stack lines of their own.
        let mut cuts = [0, space.heap.start, space.stack.start, space.stack.end, USER_END];
        cuts.sort_unstable();
        for [start, end] in cuts.array_windows() {
            for (part, area) in space.parts(&(*start..*end)) {
                let mut name = "";
                if overlap(&part, &space.heap) {
                    name = "[heap]";
                } else if overlap(&part, &space.stack) {
                    name = "[stack]";
                }
                text.extend(line(&part, area, name));
            }
        }
        text
    }
}

/// One line. `name` is for an area that shows no file.
fn line(range: &Range<u64>, area: &Area, name: &str) -> Vec<u8> {
    let letter = |right, letter| if area.rights.contains(right) { letter } else { '-' };
    let rights = String::from_iter([
        letter(ProtFlags::READ, 'r'),
        letter(ProtFlags::WRITE, 'w'),
        letter(ProtFlags::EXEC, 'x'),
        if area.is_shared() { 's' } else { 'p' },
    ]);
    let mut source = "00000000 00:00 0".to_owned();
    let mut name = name.as_bytes().to_vec();
    if let Origin::File { file, shift, .. } = &area.origin {
        let offset = range.start.wrapping_add(*shift);
        let device = format!("{:02x}:{:02x}", major(file.device), minor(file.device));
        source = format!("{offset:08x} {device} {}", file.inode);
        let path = file.path().unwrap_or_default().into_os_string().into_vec();
        name = path.split(|byte| *byte == b'\n').collect::<Vec<_>>().join(&b"\\012"[..]);
    }
    let mut line = format!("{:08x}-{:08x} {rights} {source} ", range.start, range.end).into_bytes();
    if !name.is_empty() {
        line.resize(line.len().max(NAME_COLUMN), b' ');
        line.extend(name);
    }
    line.push(b'\n');
    line
}
