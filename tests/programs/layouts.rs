//! Every field of our copies of the C structures is where `<infiniband/verbs.h>` has it.

use std::fmt::{Debug, Write};
use std::fs;

use verbring_abi::verbs::*;
use verbring_testing::{compile_c, has_verbs_header};
use zerocopy::FromBytes;

/// The member at which a field begins, where that has another name or size in C.
const ELSEWHERE: &[(&str, &str, &str)] = &[
    ("ibv_device", "ops", "_ops"),
    ("ibv_cq", "sync", "mutex"),
    ("ibv_qp", "sync", "mutex"),
    ("ibv_srq", "sync", "mutex"),
    ("ibv_wq", "sync", "mutex"),
    ("ibv_cq_ex", "cq", "context"),
    ("ibv_mw", "mw_type", "type"),
    ("ibv_flow_attr", "flow_type", "type"),
    ("ibv_send_wr", "remote_srqn", "qp_type.xrc.remote_srqn"),
    ("ibv_send_wr", "mw", "bind_mw.mw"),
    ("ibv_send_wr", "mw_rkey", "bind_mw.rkey"),
    ("ibv_send_wr", "bind_info", "bind_mw.bind_info"),
    ("ibv_rx_hash_conf", "function", "rx_hash_function"),
    ("ibv_rx_hash_conf", "key_len", "rx_hash_key_len"),
    ("ibv_rx_hash_conf", "key", "rx_hash_key"),
    ("ibv_rx_hash_conf", "fields_mask", "rx_hash_fields_mask"),
    ("ibv_device_attr_ex", "rss_supported_qpts", "rss_caps.supported_qpts"),
    ("ibv_device_attr_ex", "max_rwq_indirection_tables", "rss_caps.max_rwq_indirection_tables"),
    (
        "ibv_device_attr_ex",
        "max_rwq_indirection_table_size",
        "rss_caps.max_rwq_indirection_table_size",
    ),
    ("ibv_device_attr_ex", "rx_hash_fields_mask", "rss_caps.rx_hash_fields_mask"),
    ("ibv_device_attr_ex", "rx_hash_function", "rss_caps.rx_hash_function"),
];

/// The field that each byte belongs to, found by setting the byte and seeing what prints otherwise.
fn owners<T: FromBytes + Debug>() -> Vec<String> {
    let print = |byte: usize| {
        let bytes: Vec<u8> = (0..size_of::<T>()).map(|place| (place == byte).into()).collect();
        format!("{:#?}", T::read_from_bytes(&bytes).unwrap())
    };
    let zero = print(usize::MAX);
    let owner = |byte| {
        let same = zero.lines().zip(print(byte).lines()).take_while(|(a, b)| a == b).count();
        let fields = zero.lines().take(same + 1).filter_map(|line| line.split_once(':'));
        let outermost = fields.filter(|(name, _)| !name.starts_with("     "));
        outermost.last().unwrap().0.trim().to_owned()
    };
    (0..size_of::<T>()).map(owner).collect()
}

/// C assertions about the structure `name`, whose size is `relation` to ours.
fn assertions(name: &str, relation: &str, owners: &[String]) -> String {
    let kind = format!("{} {name}", if name == "ibv_gid" { "union" } else { "struct" });
    let mut text = format!("HOLDS(sizeof({kind}) {relation} {});\n", owners.len());
    let mut offset = 0;
    for bytes in owners.chunk_by(|a, b| a == b) {
        let (field, size) = (&*bytes[0], bytes.len());
        match ELSEWHERE.iter().find(|entry| (entry.0, entry.1) == (name, field)) {
            // Padding in C.
            _ if field.starts_with('_') || field == "cvlan" => Ok(()),
            Some((.., member)) => writeln!(text, "HOLDS(offsetof({kind}, {member}) == {offset});"),
            None => writeln!(
                text,
                "HOLDS(offsetof({kind}, {field}) == {offset});
                 HOLDS(sizeof((({kind} *)0)->{field}) == {size});"
            ),
        }
        .unwrap();
        offset += size;
    }
    text
}

macro_rules! structures {
    ($relation:literal: $($name:ident)*) => {
        [$(assertions(stringify!($name), $relation, &owners::<$name>())),*].concat()
    };
}

#[test]
fn the_structures_agree_with_the_header() {
    if !has_verbs_header() {
        return;
    }
    let whole = structures!("==":
        ibv_ah ibv_ah_attr ibv_async_event ibv_comp_channel ibv_context ibv_cq ibv_device
        ibv_device_attr ibv_flow ibv_flow_attr ibv_gid ibv_gid_entry ibv_global_route ibv_grh ibv_mr
        ibv_mw ibv_mw_bind ibv_mw_bind_info ibv_pd ibv_qp ibv_qp_attr ibv_qp_cap ibv_qp_init_attr
        ibv_qp_open_attr ibv_recv_wr ibv_rwq_ind_table ibv_rwq_ind_table_init_attr ibv_rx_hash_conf
        ibv_send_wr ibv_sge ibv_srq ibv_srq_attr ibv_srq_init_attr ibv_values_ex ibv_wc ibv_wq
        ibv_wq_attr ibv_wq_init_attr ibv_xrcd ibv_xrcd_init_attr
    );
    let grown = structures!(">":
        ibv_cq_ex ibv_cq_init_attr_ex ibv_device_attr_ex ibv_port_attr ibv_qp_init_attr_ex
        ibv_srq_init_attr_ex
    );
    assert!(whole.contains("offsetof(struct ibv_qp, qp_num) == 52"), "{whole}");
    let folder = tempfile::tempdir().unwrap();
    let source = folder.path().join("layouts.c");
    let start = "#include <infiniband/verbs.h>\n#define HOLDS(claim) _Static_assert(claim, #claim)";
    fs::write(&source, format!("{start}\n{whole}{grown}int main(void) {{}}\n")).unwrap();
    compile_c(&source, folder.path(), &[]);
}
