//! The `static` that describes one attribute, and the values of its `arg(..)`.

use proc_macro2::{Span, TokenStream, TokenTree};
use quote::{ToTokens, format_ident, quote, quote_spanned};
use syn::{Expr, Ident, ext::IdentExt, spanned::Spanned};

use crate::options::{Amount, Choice, Key, Options, Rate, Window};

pub struct Site<'a> {
    pub runtime: &'a Ident,
    pub name: Ident,
    /// The attribute's own span, whose line is reported.
    pub span: Span,
    pub options: Options,
}

impl Site<'_> {
    pub fn declaration(&self, handler: &Ident) -> TokenStream {
        let Self { runtime, name, options, .. } = self;
        let operation = cfg!(feature = "utoipa").then(|| self.operation(handler));
        let handler = handler.to_string();
        let line = quote_spanned!(self.span=> ::core::line!());
        let namespace = &options.namespace;

        // Each is an item of its own, so that the compiler reports every one that fails.
        let mut constants = Vec::new();
        let mut limits = Vec::new();
        let mut rates = Vec::new();
        for (index, rate) in options.rates.iter().enumerate() {
            let burst =
                options.burst.as_ref().filter(|_| index == 0).map(|(_, burst)| match burst {
                    Amount::Constant(expr, _) => {
                        let checked = self.call("check_limit", expr, quote!(#expr));
                        constants.push(
                            quote!(const __RATE_LIMIT_BURST: ::core::primitive::u64 = #checked;),
                        );
                        limits.push(format_ident!("__RATE_LIMIT_BURST"));
                        quote!(__RATE_LIMIT_BURST)
                    }
                    Amount::Computed(expr) | Amount::Arg(expr) => self.once(expr),
                });
            let kind = self.rule_kind(rate, burst.as_ref());
            let is_given = rate.limit.arg().is_some();
            let mut limit = quote!(None);
            if let Amount::Constant(expr, _) = &rate.limit {
                let constant = format_ident!("__RATE_LIMIT_WINDOW_{index}");
                let checked = if options.takes_credit(rate) {
                    quote!(#expr)
                } else {
                    self.call("check_limit", expr, quote!(#expr))
                };
                constants.push(quote!(const #constant: ::core::primitive::u64 = #checked;));
                limit = quote!(Some(#constant));
                limits.extend((rate.is_timed() && burst.is_none()).then_some(constant));
            } else if let Amount::Computed(expr) = &rate.limit {
                let value = self.once(expr);
                limit = quote!(Some(#value));
            }
            rates.push(quote! {
                ::#runtime::__private::Rule {
                    kind: ::#runtime::__private::RuleKind::#kind,
                    limit: ::core::option::Option::#limit,
                    is_given: #is_given,
                }
            });
        }
        let mut settings = self.settings();
        if let Some(Amount::Constant(expr, _)) = &options.cost {
            let checked = self.call("check_cost", expr, quote!(#expr, &[#(#limits),*]));
            constants.push(quote!(const __RATE_LIMIT_COST: ::core::primitive::u64 = #checked;));
            settings.push(quote!(budget.cost = __RATE_LIMIT_COST));
        } else if let Some(Amount::Computed(expr)) = &options.cost {
            let value = self.once(expr);
            settings.push(quote!(budget.cost = #value));
        }

        let (key, key_source) = match &options.key {
            Some((key, source)) => (self.key(key), source.as_str()),
            None => (quote!(Ip), "ip"),
        };
        let backend = options.backend.as_ref().map_or(quote!(None), |name| quote!(Some(#name)));
        let is_configured = options.configured.is_some();
        let policy = Ident::new("__policy", Span::mixed_site());

        quote! {
            static #name: ::#runtime::__private::Site = {
                #(#constants)*
                ::#runtime::__private::Site {
                    location: ::#runtime::Location {
                        handler: ::core::concat!(::core::module_path!(), "::", #handler),
                        file: ::core::file!(),
                        line: #line,
                    },
                    namespace: #namespace,
                    backend: ::core::option::Option::#backend,
                    is_configured: #is_configured,
                    key: ::#runtime::__private::KeySpec::#key,
                    key_source: #key_source,
                    configure: |#policy| {
                        #policy.budget.rules = ::std::vec![#(#rates),*];
                        #(#policy.#settings;)*
                    },
                    #operation
                    state: ::#runtime::__private::SiteState::new(),
                }
            };
            ::#runtime::__private::inventory::submit!(::#runtime::__private::Linked(&#name));
        }
    }

    /// The field that names the handler's operation, by the type that `#[utoipa::path]` puts beside
    /// it. That attribute may have run already, or not be there, so the compiler looks: the inner
    /// import brings in the module's type of that name, if it has one, over the outer one's stand-in.
    fn operation(&self, handler: &Ident) -> TokenStream {
        let (runtime, path) =
            (self.runtime, format_ident!("__path_{}", handler.unraw(), span = Span::call_site()));
        quote! {
            operation: || {
                mod __rate_limit_stand_in {
                    pub type #path = ();
                }
                use __rate_limit_stand_in::*;
                {
                    use self::*;
                    use ::#runtime::__private::Undocumented as _;
                    ::#runtime::__private::Probe::<#path>(::core::marker::PhantomData).name(|| ())
                }
            },
        }
    }

    /// The `Args` that this attribute is decided with.
    pub fn args(&self) -> TokenStream {
        let Self { runtime, options, .. } = self;
        let option = |value: Option<TokenStream>| {
            let variant = value.map_or(quote!(None), |value| quote!(Some(#value)));
            quote!(::core::option::Option::#variant)
        };
        let key = match &options.key {
            Some((Key::ArgOrIp(expr), _)) => self.call("optional_key_of", expr, borrow(expr)),
            _ => option(options.key_arg().map(|expr| self.call("key_of", expr, borrow(expr)))),
        };
        let cost =
            option(options.cost.as_ref().and_then(Amount::arg).map(|it| self.read(it, "amount")));
        let limits = options.rates.iter().filter_map(|rate| rate.limit.arg());
        let limits = limits.map(|expr| self.read(expr, "limit"));
        let plan =
            option(options.plan.as_ref().map(|expr| self.call("plan_of", expr, borrow(expr))));
        quote! {
            ::#runtime::__private::Args {
                plan: #plan,
                key: #key,
                cost: #cost,
                limits: ::core::convert::From::from([#(#limits),*].as_slice()),
            }
        }
    }

    /// The value of an unsigned integer of any type, through a method of the runtime's `Amount`.
    fn read(&self, expr: &Expr, method: &str) -> TokenStream {
        let (runtime, method) = (self.runtime, Ident::new(method, at(expr)));
        let wrapped = self.call("Amount", expr, borrow(expr));
        quote! {{
            use ::#runtime::__private::AnyAmount as _;
            #wrapped.#method()
        }}
    }

    fn once(&self, expr: &Expr) -> TokenStream {
        let value = self.read(expr, "amount");
        quote! {{
            static __RATE_LIMIT_VALUE: ::std::sync::OnceLock<::core::primitive::u64> = ::std::sync::OnceLock::new();
            *__RATE_LIMIT_VALUE.get_or_init(|| #value)
        }}
    }

    /// The variant of `RuleKind`.
    fn rule_kind(&self, rate: &Rate, burst: Option<&TokenStream>) -> TokenStream {
        let Self { runtime, options, .. } = self;
        let anchor = if let Some((_, Some(zone))) = &options.align {
            quote!(::#runtime::__private::Anchor::in_zone(#zone))
        } else {
            quote!(::#runtime::__private::Anchor::UTC)
        };
        match rate.window {
            None => quote!(AtOnce),
            Some(Window::Month) => quote!(Month(#anchor)),
            Some(Window::Year) => quote!(Year(#anchor)),
            Some(Window::Seconds(seconds)) if options.is_calendar(rate) => {
                quote!(Calendar(#seconds, #anchor))
            }
            Some(Window::Seconds(seconds)) if burst.is_some() => {
                quote!(Bucket(#seconds, #burst))
            }
            Some(Window::Seconds(seconds)) => quote!(Sliding(#seconds)),
        }
    }

    /// What the options change in the runtime's `Policy`, each as `field = value`.
    fn settings(&self) -> Vec<TokenStream> {
        let Self { runtime, options, .. } = self;
        let mut settings = Vec::new();
        settings.extend(options.reserve.iter().map(|_| quote!(budget.reserves = true)));
        settings.extend(options.cost.iter().map(|_| quote!(budget.has_cost = true)));
        settings.extend(options.plan.iter().map(|_| quote!(budget.has_plan = true)));
        settings.extend(options.exclude.iter().map(|path| {
            let exclude = self.call("exclude", path, quote!(#path));
            quote!(request.excludes = ::std::vec![#exclude])
        }));
        settings.extend(options.responder.iter().map(|expr| {
            let responder = self.call("responder", expr, quote!(#expr));
            quote!(response.responder = #responder)
        }));
        let choices = [
            (&options.strategy, quote!(budget.strategy), quote!(Strategy)),
            (&options.headers, quote!(response.headers), quote!(HeaderMode)),
            (&options.on_key_error, quote!(request.on_key_error), quote!(KeyErrorPolicy)),
            (&options.count, quote!(response.count), quote!(Count)),
        ];
        for (choice, field, kind) in choices {
            settings.extend(
                choice.iter().map(variant).map(|it| quote!(#field = ::#runtime::#kind::#it)),
            );
        }
        settings.extend(options.on_error.iter().map(|choice| {
            let on_error = quote!(::#runtime::__private::OnError);
            let value = match (&choice.argument, variant(choice)) {
                (Some(path), _) => self.call("custom_on_error", path, quote!(#path)),
                _ if choice.word == "fallback" => quote!(#on_error::BackendsFallback),
                (_, policy) => quote!(#on_error::Policy(::#runtime::BackendErrorPolicy::#policy)),
            };
            quote!(on_error = #value)
        }));
        settings.extend(options.flags.iter().map(|(name, value)| {
            let group = if name == "permissive" { quote!(budget) } else { quote!(response) };
            quote!(#group.#name = #value)
        }));
        settings.extend(options.durations.iter().map(|(name, lengths)| {
            let lengths = lengths.iter().map(|length| {
                let (seconds, nanos) = (length.as_secs(), length.subsec_nanos());
                quote!(::core::time::Duration::new(#seconds, #nanos))
            });
            match &*name.to_string() {
                "backend_timeout" => quote!(budget.#name = #(#lengths)*),
                "block_for" => {
                    quote!(budget.#name = ::core::option::Option::Some(::std::vec![#(#lengths),*]))
                }
                _ => quote!(budget.#name = ::core::option::Option::Some(#(#lengths)*)),
            }
        }));
        settings
    }

    fn key(&self, key: &Key) -> TokenStream {
        let runtime = self.runtime;
        let extractor = match key {
            Key::Ip => return quote!(Ip),
            Key::Arg(_) => return quote!(Arg),
            Key::ArgOrIp(_) => return quote!(ArgOrIp),
            Key::Global => quote!(::#runtime::extract::Global),
            Key::Bearer => quote!(::#runtime::extract::Bearer),
            Key::Header(name) => quote!(::#runtime::extract::Header::new(#name)?),
            Key::Extractor(expr) => quote!(#expr),
        };
        let extractor = self.call("extractor", &extractor, extractor.clone());
        quote!(Extractor(|| ::core::result::Result::Ok(#extractor)))
    }

    /// A call into the runtime whose errors are shown at the user's tokens.
    fn call(&self, function: &str, blame: &impl ToTokens, arguments: TokenStream) -> TokenStream {
        let span = at(blame);
        let (mut runtime, function) = (self.runtime.clone(), Ident::new(function, span));
        runtime.set_span(span);
        let mut arguments = proc_macro2::Group::new(proc_macro2::Delimiter::Parenthesis, arguments);
        let last = blame.to_token_stream().into_iter().last();
        arguments.set_span(last.as_ref().map_or(span, at::<TokenTree>));
        quote_spanned!(span=> ::#runtime::__private::#function #arguments)
    }
}

/// The place of the user's tokens, but known to lints as generated code.
pub fn at<T: ToTokens>(tokens: &T) -> Span {
    Span::call_site().located_at(tokens.span())
}

fn borrow(expr: &Expr) -> TokenStream {
    quote_spanned!(at(expr)=> &(#expr))
}

/// The runtime's enum variant for a value such as `fail_open` or `when(PATH)`.
fn variant(choice: &Choice) -> TokenStream {
    let name = match choice.word.to_string().as_str() {
        "global" => "UseGlobalKey".to_owned(),
        "openai" => "OpenAi".to_owned(),
        "github" => "GitHub".to_owned(),
        word => word.split('_').map(|part| part[..1].to_uppercase() + &part[1..]).collect(),
    };
    let (name, argument) = (format_ident!("{name}"), choice.argument.iter());
    quote!(#name #((#argument))*)
}
