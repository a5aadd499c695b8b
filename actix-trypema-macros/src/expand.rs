//! The two stages. The first leaves the function as it is, so that neighbouring attributes see the
//! signature that was written; the second runs after all of them, and puts the guard in.

use std::collections::HashSet;

use proc_macro_crate::{FoundCrate, crate_name};
use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, format_ident, quote, quote_spanned};
use syn::{
    FnArg, Ident, ItemFn, LitStr, PatType, ReturnType, Type, parse_quote,
    visit_mut::{self, VisitMut},
};

use crate::{
    errors::Errors,
    handler, module, parse,
    site::{Site, at},
    validate,
};

const SECOND_STAGE: &str = "__rate_limit_expand";

pub fn defer(options: &TokenStream, item: TokenStream) -> TokenStream {
    let mut errors = Errors::default();
    let parsed = if module::is_skip(options) {
        errors.at(options, "`skip` exempts a function of a module that has `#[rate_limit(..)]`, and this is not one; remove the attribute");
        None
    } else if let Ok(module) = syn::parse2(item.clone()) {
        return module::expand(options, module, &runtime());
    } else {
        errors.keep(parse::options(options.clone()))
    };
    let function = handler::parse(item.clone(), &mut errors);
    if let (Some(parsed), Some(function)) = (&parsed, &function) {
        validate::check_static(parsed, &function.sig, &mut errors);
    }
    match (errors.finish(), function) {
        (Ok(()), Some(mut function)) => {
            let (runtime, stage) = (runtime(), format_ident!("{SECOND_STAGE}"));
            function.attrs.push(parse_quote!(#[::#runtime::__private::#stage(#options)]));
            function.into_token_stream()
        }
        // With the item still there, its users raise no errors of their own.
        (result, _) => {
            result.err().map(syn::Error::into_compile_error).into_iter().chain([item]).collect()
        }
    }
}

pub fn guard(options: TokenStream, item: TokenStream) -> syn::Result<TokenStream> {
    let mut function: ItemFn = syn::parse2(item)?;
    let mut attributes = vec![(Span::call_site(), options)];
    for stacked in
        function.attrs.extract_if(.., |attribute| module::is_named(attribute, SECOND_STAGE))
    {
        attributes.push((stacked.pound_token.span, stacked.meta.require_list()?.tokens.clone()));
    }
    let runtime = runtime();
    let mut sites = Vec::new();
    for (index, (span, options)) in attributes.into_iter().enumerate() {
        let (name, options) = (format_ident!("__RATE_LIMIT_{index}"), parse::options(options)?);
        sites.push(Site { runtime: &runtime, name, span, options });
    }
    if let Some(second) = sites.iter().filter_map(|it| it.options.duration("max_delay")).nth(1) {
        let message = "a request can wait in only one queue, or one client's wait would hold up others; \
                       keep `max_delay` on one of the handler's attributes";
        let error = syn::Error::new_spanned(second, message).into_compile_error();
        return Ok(quote!(#error #function));
    }
    put_guard_in(&mut function, &runtime, &sites);
    Ok(function.into_token_stream())
}

/// The name under which the calling crate depends on the runtime.
fn runtime() -> Ident {
    match crate_name("actix-trypema") {
        Ok(FoundCrate::Name(name)) => format_ident!("{name}"),
        _ => format_ident!("actix_trypema"),
    }
}

fn put_guard_in(function: &mut ItemFn, runtime: &Ident, sites: &[Site<'_>]) {
    // Hygiene does not shield a binding from a unit struct of its name, and `#[get]` turns every
    // handler into one. Hence the underscores.
    let local = Span::mixed_site();
    let private = quote!(::#runtime::__private);
    let signature = &mut function.sig;

    let inputs = std::mem::take(&mut signature.inputs).into_iter();
    let parameters: Vec<_> = inputs.enumerate().filter_map(Parameter::new).collect();
    signature.inputs.push(syn::parse_quote_spanned!(local=> mut __request: #private::RawRequest));
    let output: Type = match &signature.output {
        ReturnType::Type(_, output) => (**output).clone(),
        ReturnType::Default => parse_quote!(()),
    };
    signature.output = parse_quote!(-> #private::Guarded<#output>);
    let mut inferred = output.clone();
    InferImplTrait.visit_type_mut(&mut inferred);

    let declarations = sites.iter().map(|site| site.declaration(&signature.ident));
    let (late, early): (Vec<_>, Vec<_>) = sites.iter().partition(|site| site.options.uses_args());
    let namespaces: HashSet<_> =
        sites.iter().map(|it| it.options.namespace.as_ref().map(LitStr::value)).collect();
    let (may_overlap, has_later_point) = (namespaces.len() < sites.len(), !late.is_empty());
    let (count, must_commit) = (sites.len(), has_later_point && !early.is_empty());
    let record = late.iter().any(|site| site.options.records());
    let record = record.then(|| quote_spanned!(local=> __guard.record();));
    let reserves = sites.iter().any(|site| site.options.reserve.is_some());
    let reserves = reserves.then(|| quote_spanned!(local=> __guard.expect_actual_cost();));
    let first = &sites[0].name;
    let catch_up = stop_on(&quote_spanned!(local=> __guard.catch_up(&#first)), &private);
    let bans = has_later_point.then(|| {
        let names = late.iter().map(|site| &site.name);
        stop_on(&quote_spanned!(local=> __guard.check_bans(&[#(&#names),*])), &private)
    });
    let (early, late) = (decision(&early, &private), decision(&late, &private));

    let recordings = parameters.iter().map(Parameter::recording);
    let values = parameters.iter().map(|parameter| &parameter.value);
    let types = parameters.iter().map(Parameter::tuple_type);
    let bindings = parameters.iter().map(Parameter::binding);
    let statements = &function.block.stmts;
    let output = Ident::new("__output", local.located_at(at(&output)));

    let body = quote_spanned! {local=>
        #(#declarations)*
        let mut __guard = __request.guard::<#count>(#may_overlap, #has_later_point);
        #(#recordings)*
        #record
        #reserves
        let mut __guarded = 'guard: {
            #catch_up
            #bans
            #early
            let (#(#values,)*) = match __guard.extract::<(#(#types,)*)>().await {
                ::core::result::Result::Ok(__values) => __values,
                ::core::result::Result::Err(__error) => break 'guard __guard.fail(__error),
            };
            #(#bindings)*
            #late
            __guard.start(#must_commit);
            let #output = async {
                // Never taken: it gives the block the return type before the body is checked.
                if let ::core::option::Option::Some(__never) = ::core::option::Option::None::<#inferred> {
                    return __never;
                }
                { #(#statements)* }
            }
            .await;
            __guard.respond(#output)
        };
        if let ::core::option::Option::Some(__settling) = __guard.finish(&mut __guarded) {
            __settling.await;
        }
        __guarded
    };
    function.block.stmts = vec![syn::Stmt::Expr(syn::Expr::Verbatim(body), None)];
}

/// Decides the attributes as one. Either all of them use `arg(..)`, or none does.
fn decision(sites: &[&Site<'_>], private: &TokenStream) -> Option<TokenStream> {
    let local = Span::mixed_site();
    let args = if sites.first()?.options.uses_args() {
        // The block lets an expression use `?`, which then answers as a failed extractor does.
        let args = sites.iter().map(|site| site.args());
        quote_spanned! {local=>
            match async { ::core::result::Result::Ok::<_, #private::Error>([#(#args),*]) }.await {
                ::core::result::Result::Ok(__args) => __args,
                ::core::result::Result::Err(__error) => break 'guard __guard.fail(__error),
            }
        }
    } else {
        quote!([])
    };
    let names = sites.iter().map(|site| &site.name);
    Some(stop_on(&quote_spanned!(local=> __guard.check([#(&#names),*], &#args)), private))
}

/// Answers in the handler's place, if `check` stops the request.
fn stop_on(check: &TokenStream, private: &TokenStream) -> TokenStream {
    quote_spanned! {Span::mixed_site()=>
        if let ::core::option::Option::Some(__check) = #check {
            if let ::core::option::Option::Some(__refusal) = __guard.wait(__check).await {
                break 'guard #private::Guarded::new(*__refusal);
            }
        }
    }
}

/// One of the handler's own parameters.
struct Parameter {
    written: PatType,
    /// Holds the extracted value, so that one bound to `_` still lives as long as the handler runs.
    value: Ident,
    /// The predicates of its `#[cfg(..)]`. Where they are false, `()` is extracted in its place.
    conditions: Vec<TokenStream>,
}

impl Parameter {
    fn new((index, input): (usize, FnArg)) -> Option<Self> {
        let FnArg::Typed(written) = input else { return None };
        let cfgs = written.attrs.iter().filter(|attribute| attribute.path().is_ident("cfg"));
        let conditions = cfgs.filter_map(|cfg| cfg.parse_args().ok()).collect();
        let value = format_ident!("__value{index}", span = Span::mixed_site());
        Some(Self { written, value, conditions })
    }

    fn recording(&self) -> TokenStream {
        let (ty, conditions) = (&self.written.ty, &self.conditions);
        quote_spanned!(Span::mixed_site()=> #(#[cfg(#conditions)])* __guard.record_for::<#ty>();)
    }

    fn tuple_type(&self) -> TokenStream {
        if self.conditions.is_empty() { self.written.ty.to_token_stream() } else { quote!(_) }
    }

    fn binding(&self) -> TokenStream {
        let Self { written: PatType { attrs, pat, ty, .. }, value, conditions } = self;
        let absent = (!conditions.is_empty())
            .then(|| quote!(#[cfg(not(all(#(#conditions),*)))] let () = #value;));
        quote!(#(#attrs)* let #pat: #ty = #value; #absent)
    }
}

/// `impl Trait` is not allowed inside a body.
struct InferImplTrait;

impl VisitMut for InferImplTrait {
    fn visit_type_mut(&mut self, ty: &mut Type) {
        match ty {
            Type::ImplTrait(_) => *ty = parse_quote!(_),
            _ => visit_mut::visit_type_mut(self, ty),
        }
    }
}
