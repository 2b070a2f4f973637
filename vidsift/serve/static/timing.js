// Limits how often callbacks run, and discards the responses to superseded requests.

/**
 * Returns a function that wraps promises. A wrapped promise settles only if no other has been
 * wrapped since, so a slow response cannot overwrite the response to a later request.
 * @returns {(promise: Promise) => Promise}
 */
export function createLatestPromiseFilter() {
  let latestPromise;
  return (promise) => {
    latestPromise = promise;
    return new Promise((resolve, reject) => {
      const settleIfLatest = (settle, value) => {
        if (promise === latestPromise) settle(value);
      };
      promise.then(
        (value) => settleIfLatest(resolve, value),
        (error) => settleIfLatest(reject, error),
      );
    });
  };
}

/** Returns a function that runs `callback` once `delayMilliseconds` pass without another call. */
export function debounceCallback(callback, delayMilliseconds = 200) {
  let timer;
  return () => {
    clearTimeout(timer);
    timer = setTimeout(callback, delayMilliseconds);
  };
}
