//! Lets the workers of one server share a backend that each of them builds.
//!
//! `HttpServer::new`'s closure runs once for each worker and socket. A backend for each would
//! multiply every limit.

use std::{
    panic::Location,
    sync::{Arc, Mutex, Weak},
};

use actix_rt::System;

use crate::store::{settings::Settings, stripes::lock};

/// The values that workers have built, by where and how.
pub(super) struct PerServer<T>(Mutex<Vec<(Origin, Weak<T>)>>);

#[derive(PartialEq)]
struct Origin {
    /// `None` under a plain Tokio runtime, where nothing tells servers apart.
    system: Option<usize>,
    call_site: &'static Location<'static>,
    settings: Settings,
}

impl<T> PerServer<T> {
    pub const fn new() -> Self {
        Self(Mutex::new(Vec::new()))
    }

    /// On any thread but a worker's, such as a test's, the value is always new.
    #[track_caller]
    pub fn get_or(&self, settings: &Settings, make: impl FnOnce() -> T) -> Arc<T> {
        // actix marks its workers in no other way.
        let is_worker = std::thread::current().name().is_some_and(|name| {
            name.starts_with("actix-rt|system:") || name.starts_with("actix-server worker")
        });
        if !is_worker {
            return Arc::new(make());
        }
        let system = System::try_current().map(|system| system.id());
        let origin = Origin { system, call_site: Location::caller(), settings: settings.clone() };
        let mut built = lock(&self.0);
        built.retain(|(_, value)| value.strong_count() > 0);
        if let Some(value) =
            built.iter().find_map(|(other, it)| it.upgrade().filter(|_| *other == origin))
        {
            return value;
        }
        let value = Arc::new(make());
        built.push((origin, Arc::downgrade(&value)));
        value
    }
}
