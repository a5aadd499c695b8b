//! From an attribute's tokens to its [`Options`], carrying on after each mistake.

use proc_macro2::{TokenStream, TokenTree};
use syn::{
    Expr, Ident, Token,
    ext::IdentExt,
    parse::{ParseStream, Parser},
};

use crate::{
    errors::{Errors, alternatives, nearest},
    options::{Amount, Mentioned, Options, Rate, UNITS, Window},
    validate, values,
};

const NAMES: &[&str] = &[
    "namespace",
    "per_second",
    "per_minute",
    "per_hour",
    "per_day",
    "per_week",
    "per_month",
    "per_year",
    "burst",
    "align",
    "concurrent",
    "limit",
    "window",
    "key",
    "cost",
    "backend",
    "strategy",
    "headers",
    "remaining_header",
    "responder",
    "exclude",
    "on_key_error",
    "on_error",
    "backend_timeout",
    "permissive",
    "record_outcome",
    "count",
    "block_for",
    "max_delay",
];

pub fn options(tokens: TokenStream) -> syn::Result<Options> {
    let mut errors = Errors::default();
    let mut mentioned = Mentioned::new();
    let pairs =
        (|input: ParseStream| Ok(pairs(input, &mut mentioned, &mut errors))).parse2(tokens)?;

    let mut options = Options::default();
    let window = pairs.iter().find(|(name, _)| name == "window");
    let window = window.and_then(|(name, value)| Some((name, errors.keep(values::window(value))?)));
    for (name, value) in &pairs {
        errors.keep(set(&mut options, name, value, window, mentioned.contains_key("window")));
    }
    validate::check(&mut options, &mentioned, &mut errors);
    errors.finish().map(|()| options)
}

fn pairs(input: ParseStream, mentioned: &mut Mentioned, errors: &mut Errors) -> Vec<(Ident, Expr)> {
    let mut pairs: Vec<(Ident, Expr)> = Vec::new();
    while !input.is_empty() {
        match errors.keep(pair(input, mentioned)) {
            Some((name, _)) if pairs.iter().any(|(seen, _)| *seen == name) => {
                errors.at(&name, format!("`{name}` is given twice; remove one of them"));
            }
            Some(pair) => pairs.push(pair),
            None => {
                while !input.is_empty() && !input.peek(Token![,]) {
                    let _ = input.parse::<TokenTree>();
                }
            }
        }
        if !input.is_empty() && input.parse::<Option<Token![,]>>().is_ok_and(|c| c.is_none()) {
            errors.add(input.error("expected `,` before the next option"));
        }
    }
    pairs
}

fn pair(input: ParseStream, mentioned: &mut Mentioned) -> syn::Result<(Ident, Expr)> {
    let expected = |error: syn::Error| syn::Error::new(error.span(), "expected `option = value`");
    let name = Ident::parse_any(input).map_err(expected)?;
    let word = name.to_string();
    let meant = nearest(&word, NAMES);
    if let Some(meant) = meant {
        mentioned.insert(meant, name.clone());
    }
    if meant != Some(&word) {
        let message = format!("unknown option `{name}`; {}", alternatives(&word, NAMES));
        return Err(syn::Error::new(name.span(), message));
    }
    if input.parse::<Token![=]>().is_err() || input.is_empty() || input.peek(Token![,]) {
        let message = format!("`{name}` needs a value; write `{name} = ..`");
        return Err(syn::Error::new(name.span(), message));
    }
    Ok((name, values::ungroup(input.parse()?)))
}

fn set(
    options: &mut Options,
    name: &Ident,
    value: &Expr,
    window: Option<(&Ident, Window)>,
    has_window: bool,
) -> syn::Result<()> {
    let choice = |valid| values::choice(name, value, valid).map(Some);
    match name.to_string().as_str() {
        "namespace" => options.namespace = Some(values::namespace(value)?),
        "window" => {}
        "limit" if values::word(value, "configured").is_some() => {
            options.configured = values::word(value, "configured");
        }
        "limit" if !has_window && matches!(values::limit(value, None), Ok(Amount::Arg(_))) => {
            if let Amount::Arg(plan) = values::limit(value, None)? {
                options.plan = Some(plan);
            }
        }
        "burst" => options.burst = Some((name.clone(), values::burst(value)?)),
        "concurrent" => {
            let limit = values::concurrent(value)?;
            options.rates.push(Rate { name: name.clone(), window: None, limit });
        }
        "key" => options.key = Some(values::key(name, value)?),
        "cost" => {
            (options.cost, options.reserve) =
                values::cost(value).map(|(cost, word)| (Some(cost), word))?;
        }
        "backend" => options.backend = Some(values::string(value, "\"shared\"")?),
        "strategy" => options.strategy = choice(&["absolute", "suppressed"])?,
        "align" => options.align = Some((value.clone(), values::zone(name, value)?)),
        "headers" => options.headers = choice(&["legacy", "ietf", "github", "openai", "off"])?,
        "on_key_error" => options.on_key_error = choice(&["reject", "bypass", "global"])?,
        "on_error" => {
            options.on_error = choice(&["fail_open", "fail_closed", "fallback", "custom(PATH)"])?;
        }
        "count" => options.count = choice(&["all", "failures", "when(PATH)"])?,
        "responder" => options.responder = Some(value.clone()),
        "exclude" => options.exclude = Some(values::function(value)?),
        "remaining_header" | "permissive" | "record_outcome" => {
            options.flags.push((name.clone(), values::flag(value)?));
        }
        "block_for" => options.durations.push((name.clone(), values::block_lengths(value)?)),
        "backend_timeout" | "max_delay" => {
            options.durations.push((name.clone(), vec![values::duration(value)?]));
        }
        rate => {
            let unit = UNITS.iter().find(|(unit, _)| *unit == rate);
            let window = unit.map(|&(_, window)| (name, window)).or(window);
            let limit = values::limit(value, window.map(|(_, window)| window))?;
            if let Some((name, window)) = window {
                options.rates.push(Rate { name: name.clone(), window: Some(window), limit });
            }
        }
    }
    Ok(())
}
