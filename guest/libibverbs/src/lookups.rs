//! The verbs that need no device.

use core::ffi::{c_char, c_int};

use verbring_abi::verbs::names;

macro_rules! lookups {
    ($($name:ident($value:ident) -> $result:ty = $body:expr;)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name($value: c_int) -> $result {
            $body
        }
    )*};
}

lookups! {
    ibv_wc_status_str(status) -> *const c_char = names::wc_status(status).as_ptr();
    ibv_event_type_str(event) -> *const c_char = names::event_type(event).as_ptr();
    ibv_wr_opcode_str(opcode) -> *const c_char = names::wr_opcode(opcode).as_ptr();
    ibv_node_type_str(node) -> *const c_char = names::node_type(node).as_ptr();
    ibv_port_state_str(state) -> *const c_char = names::port_state(state).as_ptr();
    ibv_rate_to_mult(rate) -> c_int = names::rate_to_mult(rate);
    mult_to_ibv_rate(mult) -> c_int = names::mult_to_rate(mult);
    ibv_rate_to_mbps(rate) -> c_int = names::rate_to_mbps(rate);
    mbps_to_ibv_rate(mbps) -> c_int = names::mbps_to_rate(mbps);
}
