//! `verbring.h` says what rdma-core's header says: every constant, field, prototype and table entry.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::fs;
use std::path::Path;
use std::process::Command;

use verbring_testing::{compile_c, has_verbs_header, run};

use crate::guests::write_c_library;

/// Of these, ours are only the beginning: objects, and structures at their sizes of 2017.
const SHORTER: &str = "ibv_context ibv_srq ibv_cq ibv_cq_ex ibv_qp ibv_wq ibv_rwq_ind_table ibv_port_attr \
    ibv_device_attr_ex ibv_cq_init_attr_ex ibv_srq_init_attr_ex ibv_qp_init_attr_ex";

/// A header without its comments.
fn read(folder: &Path, name: &str) -> String {
    let text = fs::read_to_string(folder.join("include/verbring").join(name)).unwrap();
    text.split("/*").filter_map(|part| Some(part.split_once("*/")?.1)).collect()
}

fn tokens(text: &str) -> impl Iterator<Item = &str> {
    let ends_word = |next: char| !next.is_alphanumeric() && next != '_';
    let parts = text.split_inclusive(ends_word).flat_map(move |part| {
        let (word, mark) = part.split_at(part.find(ends_word).unwrap_or(part.len()));
        [word, mark.trim()]
    });
    parts.filter(|token| !token.is_empty())
}

/// The paths of the members, up to the brace that closes them.
fn members<'a>(tokens: &mut impl Iterator<Item = &'a str>) -> Vec<String> {
    let (mut paths, mut name, mut inner) = (Vec::new(), None, None::<Vec<String>>);
    while let Some(token) = tokens.next().filter(|token| *token != "}") {
        match token {
            "{" => (name, inner) = (None, Some(members(tokens))),
            "[" => _ = tokens.nth(1),
            "," | ";" => match (name.take(), inner.take()) {
                (Some(name), None) => paths.push(String::from(name)),
                (Some(name), Some(inner)) => {
                    paths.extend(inner.iter().map(|it| format!("{name}.{it}")))
                }
                (None, inner) => paths.extend(inner.unwrap()),
            },
            word => name = Some(word),
        }
    }
    paths
}

/// C expressions whose values must be the same under both headers.
fn facts(folder: &Path) -> Vec<String> {
    let (constants, structures) = (read(folder, "constants.h"), read(folder, "structures.h"));
    let names = BTreeSet::from_iter(tokens(&constants).filter(|token| token.starts_with("IBV_")));
    let (mut facts, mut tokens) =
        (Vec::from_iter(names.into_iter().map(String::from)), tokens(&structures));
    while let (Some(kind), Some(name), Some("{")) = (tokens.next(), tokens.next(), tokens.next()) {
        for path in members(&mut tokens) {
            facts.push(format!("offsetof({kind} {name}, {path})"));
            // These two stand for what programs have no use for.
            if !["mutex", "ops"].contains(&&*path) {
                facts.push(format!("sizeof((({kind} {name} *)0)->{path})"));
            }
        }
        if !SHORTER.split(' ').any(|shorter| shorter == name) {
            facts.push(format!("sizeof({kind} {name})"));
        }
        assert_eq!(tokens.next(), Some(";"));
    }
    assert!(tokens.next().is_none() && facts.len() > 1000);
    facts
}

/// Where rdma-core's header finds the function behind an inline verb.
fn place(verb: &str, offset: &str) -> String {
    let name = match verb.trim_start_matches("ibv_") {
        "post_wq_recv" => return "offsetof(struct ibv_wq, post_recv)".into(),
        name @ ("start_poll" | "next_poll") => {
            return format!("offsetof(struct ibv_cq_ex, {name})");
        }
        "create_flow" | "destroy_flow" => verb,
        "query_rt_values_ex" => "query_rt_values",
        "verbring_query_device" => "query_device_ex",
        name => name,
    };
    if offset.starts_with('-') {
        format!(
            "(int)offsetof(struct verbs_context, {name}) - (int)offsetof(struct verbs_context, context)"
        )
    } else {
        format!("offsetof(struct ibv_context, ops.{name})")
    }
}

/// Our prototypes once more, and assertions about our inline verbs.
fn declarations(folder: &Path) -> String {
    let verbs = read(folder, "verbs.h");
    let (prototypes, inline) = verbs.split_once("#define").unwrap();
    // These three are macros there, and the last has a structure of another name.
    let macros = "#undef ibv_reg_mr\n#undef ibv_reg_mr_iova\n#undef ibv_query_port\n";
    let mut text = macros.to_owned()
        + &prototypes.replace("struct ibv_port_attr", "struct _compat_ibv_port_attr");
    for entry in inline.split("\nVERBRING_").skip(1) {
        let parts = Vec::from_iter(entry.split([',', ')']).map(str::trim));
        let offset = parts.iter().find(|part| part.parse::<i32>().is_ok()).unwrap();
        let place = match parts[1] {
            "invalidated_rkey" => "offsetof(struct ibv_cq_ex, read_imm_data)".into(),
            field if entry.starts_with("FIELD") => {
                format!("offsetof(struct ibv_cq_ex, read_{field})")
            }
            verb => place(verb, offset),
        };
        writeln!(text, "_Static_assert({place} == {offset}, \"{}\");", parts[1]).unwrap();
    }
    text
}

#[test]
fn the_header_agrees_with_rdma_cores() {
    if !has_verbs_header() {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    write_c_library(folder);
    let prints = String::from_iter(facts(folder).iter().map(|fact| format!("SHOW({fact});\n")));
    let headers = [("verbring.h", String::new()), ("infiniband/verbs.h", declarations(folder))];
    let [ours, theirs] = headers.map(|(header, declarations)| {
        let show = "#define SHOW(...) printf(\"%s is %ld\\n\", #__VA_ARGS__, (long)(__VA_ARGS__))";
        let source = folder.join("facts.c");
        let text = format!("#include <{header}>\n#include <stdio.h>\n{show}\n{declarations}\nint main(void) {{\n{prints}}}\n");
        fs::write(&source, text).unwrap();
        let include = format!("-I{}/include", folder.display());
        run(&mut Command::new(compile_c(&source, folder, &["-O0", &include]))).success()
    });
    assert_eq!(ours.lines().zip(theirs.lines()).filter(|(a, b)| a != b).collect::<Vec<_>>(), []);
}
