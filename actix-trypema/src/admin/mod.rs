//! The admin page. It uses only the public API.

mod actions;
mod bans;
mod client;
mod client_actions;
mod client_forms;
mod done;
mod form;
mod layout;
mod namespace;
mod overview;
mod reasons;
mod refusals;
mod service;
mod text;
