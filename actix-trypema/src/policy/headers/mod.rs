//! The headers that advertise a limit.

mod ietf;
mod nesting;
mod openai;
mod values;
mod writer;

pub(crate) use self::{
    nesting::{Awaited, Nesting},
    writer::HeaderWriter,
};
