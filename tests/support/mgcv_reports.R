# Prints the figures that test_summary.py compares with. The arguments are CSV files of statsmodels' data sets
# `star98`, `grunfeld` and `fair`, each written by `load_pandas().data.to_csv(path, index=False)`.
suppressMessages(library(mgcv))
tables <- lapply(commandArgs(TRUE), read.csv, stringsAsFactors = TRUE)
show <- function(name, formula, data, ...) {
  fit <- gam(formula, data = data, method = "REML", control = list(newton = list(conv.tol = 1e-10)), ...)
  s <- summary(fit)
  at <- predict(fit, data[c(1, 50, 100), ], se.fit = TRUE)
  figures <- list(link = at$fit, error = at$se.fit, df = s$edf, p = c(s$s.pv, s$pTerms.pv), explained = s$dev.expl,
                  aic = fit$aic, scale = fit$sig2)
  cat(sprintf('"%s": {%s},\n', name, paste(sprintf('"%s": [%s]', names(figures),
      sapply(figures, function(a) paste(signif(a, 6), collapse = ", "))), collapse = ", ")))
  invisible(fit)
}
ps <- function(...) paste(sprintf("s(%s, bs = 'ps')", c(...)), collapse = " + ")
schools <- transform(tables[[1]], trials = NABOVE + NBELOW, share = NABOVE / (NABOVE + NBELOW))
show("splines", as.formula(paste("share ~ PCTCHRT +", ps("LOWINC", "PERASIAN", "PERSPENK", "PTRATIO"))), schools)
show("thin-plate", share ~ s(PERHISP, PERASIAN) + s(LOWINC) + s(PCTAF, PTRATIO, AVYRSEXP, k = 25), schools)
show("varying", share ~ s(LOWINC, by = AVYRSEXP, bs = "ps") + s(PCTAF, bs = "ps"), schools)
show("select", share ~ s(LOWINC) + s(AVSALK) + s(PCTYRRND), schools, select = TRUE)
firms <- transform(tables[[2]], invest = log(invest), value = log(value), period = factor(year))
fit <- show("random", invest ~ s(value, bs = "ps") + s(firm, bs = "re") + s(period, bs = "re"), firms)
at <- predict(fit, firms[c(1, 50, 100), ], type = "terms", se.fit = TRUE)
print(list(effect = at$fit[, 2], error = at$se.fit[, 2], deviations = sqrt(fit$sig2 / fit$sp[2:3])), digits = 6)
couples <- transform(tables[[3]][seq(1, 6366, 8), ], any = affairs > 0, occupation = factor(occupation))
show("binomial", any ~ s(age, bs = "ps", k = 5) + s(yrs_married, bs = "ps", k = 6) + occupation, couples, binomial)
