//! Which operation of an API's description a handler is.

use std::{any::type_name_of_val, marker::PhantomData};

use utoipa::openapi::{HttpMethod, path::Operation};

/// What `#[utoipa::path]` says of a handler.
pub enum OperationName {
    /// It is on a function of a module.
    Known { path: String, methods: Vec<HttpMethod>, id: Option<String> },
    /// The handler's module has no such function. This is the type name of a closure in the handler.
    Unknown(&'static str),
}

/// Asks `T` for its operation, if it has one.
pub struct Probe<T>(pub PhantomData<T>);

impl<T: utoipa::Path> Probe<T> {
    /// Being inherent, this is tried before [`Undocumented::name`].
    #[must_use]
    pub fn name(self, _: impl Fn()) -> OperationName {
        OperationName::Known {
            path: T::path(),
            methods: T::methods(),
            id: T::operation().operation_id,
        }
    }
}

/// [`Probe::name`] for any other type.
pub trait Undocumented: Sized {
    /// Says where the closure is.
    fn name(self, closure: impl Fn()) -> OperationName {
        OperationName::Unknown(type_name_of_val(&closure))
    }
}

impl<T> Undocumented for Probe<T> {}

impl OperationName {
    /// `handler` is the function's name, after its module's path.
    pub(crate) fn is(
        &self,
        handler: &str,
        path: &str,
        method: &HttpMethod,
        operation: &Operation,
    ) -> bool {
        match self {
            // Nesting one description in another puts a prefix before its paths.
            Self::Known { path: own, methods, id } => {
                path.trim_end_matches('/').ends_with(own.trim_end_matches('/'))
                    && methods.contains(method)
                    && *id == operation.operation_id
            }
            // A handler inside a function cannot be looked up, so it goes by utoipa's default id.
            Self::Unknown(closure) => {
                let rest = closure.trim_start_matches('<').strip_prefix(handler);
                let is_in_module = rest.is_some_and(|rest| rest.starts_with([' ', ':', '<']));
                !is_in_module && operation.operation_id.as_deref() == handler.rsplit("::").next()
            }
        }
    }
}
