// The last step of signing in: takes the token from the page, and goes on to where the person began.

const { token, next } = document.querySelector("[data-token]").dataset;
localStorage.setItem("outrigger.token", token);
location.replace(`/${next}`);
