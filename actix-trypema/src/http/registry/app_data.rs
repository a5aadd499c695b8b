//! Finds a request's registry, however it was given to `app_data`.

use std::{
    borrow::Borrow,
    ops::Deref,
    rc::Rc,
    sync::{Arc, LazyLock},
};

use actix_web::{
    dev::ServiceRequest,
    web::{Data, ThinData},
};

use super::namespaces::Registry;

impl Registry {
    /// The registry that governs a request, or the fix if that is unclear.
    #[inline]
    pub(crate) fn of(request: &ServiceRequest) -> Result<&Self, &'static str> {
        static IMPLICIT: LazyLock<Registry> = LazyLock::new(Registry::default);
        let forms = [
            request.app_data::<Self>(),
            request.app_data::<Data<Self>>().map(Data::get_ref),
            request.app_data::<Data<Arc<Self>>>().map(|data| &**data.get_ref()),
            wrapped::<ThinData<Self>>(request),
            wrapped::<ThinData<Arc<Self>>>(request),
            wrapped::<Arc<Self>>(request),
            wrapped::<Rc<Self>>(request),
            wrapped::<Box<Self>>(request),
            wrapped::<&'static Self>(request),
        ];
        let mut found = forms.into_iter().flatten();
        let Some(registry) = found.next() else { return Ok(&IMPLICIT) };
        // actix finds the innermost of each type, but does not say which of two is nearer.
        found.all(|other| other.is(registry)).then_some(registry).ok_or(
            "the request has two different registries, such as a `Registry` and a \
             `web::Data<Registry>`; give them to `app_data` in the same form, and the innermost \
             is used",
        )
    }
}

#[inline]
fn wrapped<T: Deref<Target: Borrow<Registry>> + 'static>(
    request: &ServiceRequest,
) -> Option<&Registry> {
    request.app_data::<T>().map(|wrapper| (**wrapper).borrow())
}
