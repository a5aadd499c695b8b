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

use super::{live, registry::Registry};

impl Registry {
    /// The registry that governs a request, or the fix if that is unclear.
    #[inline]
    pub(crate) fn of(request: &ServiceRequest) -> Result<&Self, &'static str> {
        // Most programs have one registry or none, and then most of the lookups can be spared.
        let live = live::count();
        let plain = if live == 1 { request.app_data() } else { None };
        plain.map_or_else(|| Self::in_any_form(request, live), Ok)
    }

    fn in_any_form(request: &ServiceRequest, live: usize) -> Result<&Self, &'static str> {
        static IMPLICIT: LazyLock<Registry> = LazyLock::new(Registry::implicit);
        let mut found = FORMS.iter().filter_map(|form| form(request));
        let Some(registry) = (live > 0).then(|| found.next()).flatten() else {
            return (!live::any_is_shared()).then(|| &*IMPLICIT).ok_or(
                "the program has a registry on a shared backend, and this request has none; add \
                 `.app_data(registry.clone())` to the `App`, or `.app_data(Registry::default())` \
                 to count in this process",
            );
        };
        // actix finds the innermost of each type, but does not say which of two is nearer.
        (live == 1 || found.all(|other| other.is(registry))).then_some(registry).ok_or(
            "the request has two different registries, such as a `Registry` and a \
             `web::Data<Registry>`; give them to `app_data` in the same form, and the innermost \
             is used",
        )
    }
}

const FORMS: [fn(&ServiceRequest) -> Option<&Registry>; 9] = [
    |request| request.app_data::<Registry>(),
    |request| request.app_data::<Data<Registry>>().map(Data::get_ref),
    |request| request.app_data::<Data<Arc<Registry>>>().map(|data| &**data.get_ref()),
    wrapped::<ThinData<Registry>>,
    wrapped::<ThinData<Arc<Registry>>>,
    wrapped::<Arc<Registry>>,
    wrapped::<Rc<Registry>>,
    wrapped::<Box<Registry>>,
    wrapped::<&'static Registry>,
];

fn wrapped<T: Deref<Target: Borrow<Registry>> + 'static>(
    request: &ServiceRequest,
) -> Option<&Registry> {
    request.app_data::<T>().map(|wrapper| (**wrapper).borrow())
}
