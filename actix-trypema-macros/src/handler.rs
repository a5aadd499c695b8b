//! Checks that an item can be a handler.

use proc_macro2::TokenStream;
use syn::{
    FnArg, ItemFn, PathSegment, ReturnType,
    visit::{self, Visit},
};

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
    let mut actual_costs = ActualCosts::default();
    signature
        .inputs
        .iter()
        .filter(|input| !has_cfg(input))
        .for_each(|input| actual_costs.visit_fn_arg(input));
    if let Some(second) = actual_costs.0.get(1) {
        let message = "a request has one `ActualCost`, so both would be billed what was set last; keep one, \
                       and give each namespace its cost with `cost.set_in(\"namespace\", n)`";
        errors.at(second, message);
    }
    if let ReturnType::Default = signature.output {
        errors.at(&signature.ident, "a handler must return a response; add `-> impl Responder`");
    }
    Some(function)
}

fn has_cfg(input: &FnArg) -> bool {
    matches!(input, FnArg::Typed(it) if it.attrs.iter().any(|it| it.path().is_ident("cfg")))
}

/// Where parameters name the type, be it in an `Option` or a tuple.
#[derive(Default)]
struct ActualCosts<'a>(Vec<&'a PathSegment>);

impl<'a> Visit<'a> for ActualCosts<'a> {
    fn visit_path_segment(&mut self, segment: &'a PathSegment) {
        if segment.ident == "ActualCost" {
            self.0.push(segment);
        }
        visit::visit_path_segment(self, segment);
    }
}
