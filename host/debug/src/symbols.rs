//! Finding the function, file and line of a location.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::convert::Infallible;
use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::time::Instant;

use addr2line::Context;
use addr2line::gimli::{self, Dwarf, DwarfSections, EndianSlice, LittleEndian, SectionId};
use object::{Object, ObjectSymbol, SymbolKind};

use crate::modules::{Elf, Location, Module, Section, with_elf};
use crate::text::{function_name, hexadecimal, printable_path};

/// Where distributions install debug information, under each file's build id.
const DEBUG_FOLDER: &str = "/usr/lib/debug/.build-id";
const MAX_BUILD_ID: usize = 64;
/// The deepest nesting of DWARF entries that is accepted. `addr2line` recurses into nested entries,
/// so a deeper one could overflow the runner's stack.
const MAX_NESTING: isize = 512;
/// The most functions that are named for one location, counting those that are inlined there.
const MAX_INLINED: usize = 32;

type Bytes<'a> = EndianSlice<'a, LittleEndian>;
type Key = (usize, u64);

/// What is known of one function at a location, escaped for printing.
#[derive(Clone, Default)]
pub struct Function {
    pub name: Option<String>,
    /// The file and the line.
    pub source: Option<String>,
}

/// For each location, the functions that were inlined there, innermost first, and then the function
/// that contains them.
#[derive(Default)]
pub struct Names(HashMap<Key, Vec<Function>>);

impl Names {
    /// Looks up what it can before `deadline`: first every symbol table, then the debug information.
    ///
    /// A helper thread reads the files. It is abandoned if a slow or crafted file keeps it busy
    /// past the deadline.
    pub fn find<'a>(locations: impl Iterator<Item = &'a Location>, deadline: Instant) -> Self {
        let mut wanted = BTreeMap::<usize, (Arc<Module>, BTreeSet<u64>)>::new();
        for Location { module, address } in locations {
            let entry = wanted.entry(module.index);
            entry.or_insert_with(|| (module.clone(), BTreeSet::new())).1.insert(*address);
        }
        let (sender, receiver) = mpsc::channel();
        // If the thread cannot be started, the channel closes at once and no location gets a name.
        let _ = crate::spawn("verbring-names", move || {
            for pass in [search_symbols as Pass, search_dwarf] {
                for (module, addresses) in wanted.values() {
                    search_module(module, addresses, pass, &sender);
                }
            }
        });
        let mut names = Self::default();
        let time_left = || deadline.saturating_duration_since(Instant::now());
        while let Ok((key, functions)) = receiver.recv_timeout(time_left()) {
            names.add(key, functions);
        }
        names
    }

    /// Replaces what is known about a location, unless `functions` is empty. If the new outermost
    /// function has no name, it keeps the one that an earlier pass found.
    fn add(&mut self, key: Key, mut functions: Vec<Function>) {
        let known = self.0.entry(key).or_default();
        if let Some(outermost) = functions.last_mut() {
            outermost.name = outermost.name.take().or_else(|| known.pop()?.name);
            *known = functions;
        }
    }

    pub fn at(&self, location: &Location) -> &[Function] {
        self.0.get(&location.key()).map_or(&[], Vec::as_slice)
    }
}

/// Searches one file, and reports the functions at each address that it knows.
type Pass = fn(&Elf, &BTreeSet<u64>, &dyn Fn(u64, Vec<Function>));

fn search_module(
    module: &Module,
    addresses: &BTreeSet<u64>,
    pass: Pass,
    results: &Sender<(Key, Vec<Function>)>,
) {
    let Some(file) = &module.file else { return };
    // Sending fails after the deadline, when the receiver is gone. That is ignored.
    let report = |address, functions| drop(results.send(((module.index, address), functions)));
    with_elf(file, |elf| {
        pass(elf, addresses, &report);
        if let Some(debug_file) = separate_debug_file(elf, &module.path) {
            with_elf(&debug_file, |debug| pass(debug, addresses, &report));
        }
    });
}

/// Opens the separate debug file of the stripped file at `path`. It tries the distribution's debug
/// folder first, and then the file beside `path` that `.gnu_debuglink` names. The build ids must
/// match.
fn separate_debug_file(elf: &Elf, path: &Path) -> Option<File> {
    let build_id = elf.build_id().ok()??;
    let digits = hexadecimal(&build_id[..build_id.len().min(MAX_BUILD_ID)]);
    let (folder, name) = digits.split_at_checked(2)?;
    let mut candidates = vec![PathBuf::from(format!("{DEBUG_FOLDER}/{folder}/{name}.debug"))];
    if let Ok(Some((link, _))) = elf.gnu_debuglink() {
        let name = Path::new(OsStr::from_bytes(link)).file_name();
        candidates.extend(name.map(|name| path.with_file_name(name)));
    }
    candidates.into_iter().filter(|candidate| candidate.is_file()).find_map(|candidate| {
        // Open without blocking, in case the file was replaced by a named pipe after that check.
        let file =
            File::options().read(true).custom_flags(libc::O_NONBLOCK).open(candidate).ok()?;
        let is_same_build = with_elf(&file, |debug| debug.build_id() == Ok(Some(build_id)))?;
        is_same_build.then_some(file)
    })
}

fn search_symbols(elf: &Elf, addresses: &BTreeSet<u64>, report: &dyn Fn(u64, Vec<Function>)) {
    let mut found = BTreeMap::<u64, &[u8]>::new();
    let symbols = elf.symbols().chain(elf.dynamic_symbols());
    for symbol in symbols.filter(|symbol| symbol.kind() == SymbolKind::Text) {
        let code = symbol.address()..symbol.address().saturating_add(symbol.size());
        for address in addresses.range(code) {
            let Ok(name) = symbol.name_bytes() else { break };
            // Among aliases, such as `read` and `__libc_read`, the shortest is the familiar one.
            let best = found.entry(*address).or_insert(name);
            if name.len() < best.len() {
                *best = name;
            }
        }
    }
    for (address, name) in found {
        report(address, vec![Function { name: Some(function_name(name)), source: None }]);
    }
}

fn search_dwarf(elf: &Elf, addresses: &BTreeSet<u64>, report: &dyn Fn(u64, Vec<Function>)) {
    let Ok(sections) = DwarfSections::load(|id| {
        // Skip the location lists, which are large and describe only variables.
        let is_needed = ![SectionId::DebugLoc, SectionId::DebugLocLists].contains(&id);
        Ok::<_, Infallible>(if is_needed {
            Section::read(elf, id.name())
        } else {
            Section::default()
        })
    });
    let dwarf = sections.borrow(|section| EndianSlice::new(&section.content, LittleEndian));
    if !deepest_nesting(&dwarf).is_ok_and(|depth| depth <= MAX_NESTING) {
        return;
    }
    let Ok(context) = Context::from_dwarf(dwarf) else { return };
    for address in addresses {
        report(*address, functions_at(&context, *address).unwrap_or_default());
    }
}

fn deepest_nesting(dwarf: &Dwarf<Bytes>) -> gimli::Result<isize> {
    let mut deepest = 0;
    let mut units = dwarf.units();
    while let Some(unit) = units.next()? {
        let abbreviations = dwarf.abbreviations(&unit)?;
        let mut entries = unit.entries_raw(&abbreviations, None)?;
        while !entries.is_empty() {
            if let Some(abbreviation) = entries.read_abbreviation()? {
                entries.skip_attributes(abbreviation.attributes())?;
            }
            deepest = deepest.max(entries.next_depth());
        }
    }
    Ok(deepest)
}

fn functions_at(context: &Context<Bytes>, address: u64) -> gimli::Result<Vec<Function>> {
    let mut functions = Vec::new();
    let mut frames = context.find_frames(address).skip_all_loads()?;
    while let Some(frame) = frames.next()? {
        let source = frame.location.and_then(|location| {
            Some(format!("{}:{}", printable_path(location.file?.as_bytes()), location.line?))
        });
        // At the limit, each further function replaces the last, so the outermost is always kept.
        functions.truncate(MAX_INLINED - 1);
        let name = frame.function.map(|function| function_name(function.name.slice()));
        functions.push(Function { name, source });
    }
    Ok(functions)
}
