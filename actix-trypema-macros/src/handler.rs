//! Checks that an item can be a handler.

use proc_macro2::TokenStream;
use syn::{FnArg, ItemFn, ReturnType};

use crate::errors::Errors;

const MAX_EXTRACTORS: usize = 16;

pub fn parse(item: TokenStream, errors: &mut Errors) -> Option<ItemFn> {
    let Ok(function) = syn::parse2::<ItemFn>(item.clone()) else {
        let message = "`#[rate_limit]` goes on an `async fn` handler or an inline module; for a \
                       whole scope or app, wrap it in `TrypemaLimiter`";
        errors.at(item, message);
        return None;
    };
    let signature = &function.sig;
    if signature.asyncness.is_none() {
        errors.at(signature.fn_token, "a rate-limited handler must be async; write `async fn`");
    }
    if let Some(FnArg::Receiver(receiver)) = signature.inputs.first() {
        let message = "a handler cannot take `self`; remove it, and pass state in `web::Data`";
        errors.at(receiver, message);
    }
    if let Some(extra) = signature.inputs.iter().nth(MAX_EXTRACTORS) {
        errors.at(extra, "a handler takes at most 16 extractors; group some of them in a tuple");
    }
    if let ReturnType::Default = signature.output {
        errors.at(&signature.ident, "a handler must return a response; add `-> impl Responder`");
    }
    Some(function)
}
