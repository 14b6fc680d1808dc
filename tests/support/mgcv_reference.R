# Prints the figures that test_additive.py compares with. The argument is a CSV file written by
#   sklearn.datasets.load_diabetes(as_frame=True, scaled=False).frame.to_csv(path, index=False)
suppressMessages(library(mgcv))
data <- read.csv(commandArgs(TRUE)[1])
for (method in c("GCV.Cp", "REML")) {
  fit <- gam(target ~ s(age, bs = "ps") + s(s5, bs = "ps") + bmi + factor(sex), data = data, method = method,
             control = list(newton = list(conv.tol = 1e-10), mgcv.tol = 1e-12))
  terms <- predict(fit, data[1:3, ], type = "terms", se.fit = TRUE)
  print(list(method = method, score = fit$gcv.ubre, df = summary(fit)$edf, fitted = fitted(fit)[1:3],
             effect = terms$fit[, "s(s5)"], error = terms$se.fit[, "s(s5)"]), digits = 10)
}

# The figures in test_conversions.py.
w <- 1 + seq_len(nrow(data)) %% 3
fit <- gam(target ~ s(s5, bs = "ps"), data = data, weights = w, sp = 2)
print(list(scale = fit$smooth[[1]]$S.scale, df = sum(fit$edf), gcv = fit$gcv.ubre), digits = 10)
fit <- gam(target ~ s(s5, bs = "ps"), data = data, method = "NCV")
print(list(sp = fit$sp, ncv = as.numeric(fit$gcv.ubre)), digits = 10)
fit <- smooth.spline(data$age, data$target, w = w, lambda = 0.01, all.knots = TRUE)
print(list(df = fit$df), digits = 10)
