//! `#[rate_limit]` on an inline module: a default for the routes in it.

use proc_macro2::{Span, TokenStream};
use quote::ToTokens;
use syn::{Attribute, Ident, Item, ItemMod, parse_quote};

use crate::{errors::Errors, parse};

const ROUTES: [&str; 11] = [
    "get", "post", "put", "delete", "patch", "head", "options", "connect", "trace", "route",
    "routes",
];

pub fn expand(options: &TokenStream, mut module: ItemMod, runtime: &Ident) -> TokenStream {
    let mut errors = Errors::default();
    let is_valid = errors.keep(parse::options(options.clone())).is_some();
    // After a mistake no function gets the attribute, so that it is reported once.
    let attribute = is_valid.then(|| parse_quote!(#[::#runtime::rate_limit(#options)]));
    if apply(attribute.as_ref(), &mut module, &mut errors) == 0 {
        errors.add(syn::Error::new(
            Span::call_site(),
            "no function in this module would be limited; that takes a route attribute such as \
             `#[get]`, in a module with its body in braces",
        ));
    }
    let errors = errors.finish().err().map(syn::Error::into_compile_error);
    errors.into_iter().chain([module.into_token_stream()]).collect()
}

pub fn is_skip(options: &TokenStream) -> bool {
    options.to_string().trim_end_matches([',', ' ']) == "skip"
}

/// Returns how many routes there are.
fn apply(attribute: Option<&Attribute>, module: &mut ItemMod, errors: &mut Errors) -> usize {
    let mut routes = 0;
    for item in module.content.iter_mut().flat_map(|(_, items)| items) {
        match item {
            Item::Fn(function) => {
                let attributes = &mut function.attrs;
                let is_route =
                    attributes.iter().any(|it| ROUTES.iter().any(|name| is_named(it, name)));
                let has_own = attributes.iter().any(|it| is_named(it, "rate_limit"));
                let skips: Vec<_> = attributes.extract_if(.., |it| is_skipping(it)).collect();
                if let Some(skip) =
                    skips.first().filter(|_| attributes.iter().any(|it| is_named(it, "rate_limit")))
                {
                    errors.at(skip, "a function's own `#[rate_limit]` already replaces its module's; remove `skip`");
                }
                if is_route && !has_own {
                    attributes.splice(..0, attribute.cloned());
                }
                routes += usize::from(is_route);
            }
            Item::Mod(inner) if inner.attrs.iter().any(|it| is_named(it, "rate_limit")) => {
                routes += 1;
            }
            Item::Mod(inner) => routes += apply(attribute, inner, errors),
            // It may have been imported only for a `skip`, which is now gone.
            Item::Use(import) if import.to_token_stream().to_string().contains("rate_limit") => {
                import.attrs.push(parse_quote!(#[allow(unused_imports)]));
            }
            _ => {}
        }
    }
    routes
}

fn is_skipping(attribute: &Attribute) -> bool {
    is_named(attribute, "rate_limit")
        && attribute.meta.require_list().is_ok_and(|it| is_skip(&it.tokens))
}

pub fn is_named(attribute: &Attribute, name: &str) -> bool {
    attribute.path().segments.last().is_some_and(|segment| segment.ident == name)
}
